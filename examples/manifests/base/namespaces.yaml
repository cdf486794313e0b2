apiVersion: v1
kind: Namespace
metadata:
  name: belay-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
---
# Fencing evidence and the fencers' Secrets. Whoever can write ConfigMaps here can
# have any node's disks released.
apiVersion: v1
kind: Namespace
metadata:
  name: belay-fencing
