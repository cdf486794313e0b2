# For fencing/redfish and fencing/agent, which read only the Secrets that they are
# configured with. List those under resourceNames to narrow this further.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: belay-fencer-power
  namespace: belay-fencing
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
