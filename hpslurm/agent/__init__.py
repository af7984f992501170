"""The part of hpslurm that runs on the cluster. It needs only Python 3.10's standard library.

It is installed under another package name, so its modules import each other relatively.
"""
