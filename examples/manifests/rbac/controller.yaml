# For belay-controller itself, which records each transition as an Event. Its
# leader election needs only belay-tokens.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: belay-controller
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
