kind: local  # set by choosing launcher=; local starts the ranks on this machine
