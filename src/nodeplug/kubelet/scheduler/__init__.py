"""The scheduler's part: from manifests and claims to allocated devices."""
