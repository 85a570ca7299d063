apiVersion: v2
name: nodeplug
description: Gives pods a node's devices, through the device plugin API or DRA
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.21.0-0"
keywords: [device-plugin, dra, cdi, usb, vfio]
