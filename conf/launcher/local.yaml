kind: local  # start the ranks on this machine
