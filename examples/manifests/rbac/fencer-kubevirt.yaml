# For fencing/instance's KubeVirt provider, in the infrastructure cluster. Bind
# this role with a RoleBinding in the namespace of the guest cluster's VMs.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: belay-fencer-kubevirt
rules:
  - apiGroups: [kubevirt.io]
    resources: [virtualmachines]
    verbs: [list, patch]
  - apiGroups: [kubevirt.io]
    resources: [virtualmachineinstances]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, delete]
---
# Bind this one with a ClusterRoleBinding. The provider lists the guest cluster's
# Nodes too, which the role for failover allows.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: belay-fencer-kubevirt-hosts
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list]
