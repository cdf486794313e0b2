# For a person who runs "kubectl belay check", beside explain.yaml, evidence-reader.yaml
# and, for the policies, tokens.yaml.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: belay-check
rules:
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  - apiGroups: [apps]
    resources: [deployments]
    resourceNames: [belay-controller]
    verbs: [get]
  - apiGroups: [harvesterhci.io]
    resources: [settings]
    resourceNames: [server-version, vm-force-reset-policy]
    verbs: [get]
  - apiGroups: [longhorn.io]
    resources: [settings]
    resourceNames: [current-longhorn-version]
    verbs: [get]
---
# The controller's fencing file.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: belay-check
  namespace: belay-system
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get]
