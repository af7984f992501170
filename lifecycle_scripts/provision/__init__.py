"""What a HyperPod node runs when it is provisioned. It needs only Python 3.10, and can be run again."""
