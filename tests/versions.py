"""The modelled kubelets that the SDK's lifecycle is tested on: oldest, default and newest."""

from nodeplug._lib.kube.releases import DEFAULT, HAS_DRA, NEWEST, OLDEST

DEVICE_PLUGIN_VERSIONS = (f"1.{OLDEST}", DEFAULT, f"1.{NEWEST}")
DRA_VERSIONS = (f"1.{HAS_DRA[0]}", DEFAULT, f"1.{NEWEST}")
