"""The kubelet's process and its managers. A restart loses all but their checkpoints."""
