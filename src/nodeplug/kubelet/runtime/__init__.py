"""The container runtime, which outlives the kubelet: its ends of CRI and NRI."""
