# The Longhorn resources that belay and the stand-in use. Only names, scopes and
# subresources are declared.
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: volumes.longhorn.io
spec:
  group: longhorn.io
  scope: Namespaced
  names: {kind: Volume, plural: volumes, shortNames: [lhv]}
  versions:
    - name: v1beta2
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: volumeattachments.longhorn.io
spec:
  group: longhorn.io
  scope: Namespaced
  names: {kind: VolumeAttachment, plural: volumeattachments, shortNames: [lhva]}
  versions:
    - name: v1beta2
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: engines.longhorn.io
spec:
  group: longhorn.io
  scope: Namespaced
  names: {kind: Engine, plural: engines, shortNames: [lhe]}
  versions:
    - name: v1beta2
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: replicas.longhorn.io
spec:
  group: longhorn.io
  scope: Namespaced
  names: {kind: Replica, plural: replicas, shortNames: [lhr]}
  versions:
    - name: v1beta2
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodes.longhorn.io
spec:
  group: longhorn.io
  scope: Namespaced
  names: {kind: Node, plural: nodes, shortNames: [lhn]}
  versions:
    - name: v1beta2
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: settings.longhorn.io
spec:
  group: longhorn.io
  scope: Namespaced
  names: {kind: Setting, plural: settings, shortNames: [lhs]}
  versions:
    - name: v1beta2
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: backups.longhorn.io
spec:
  group: longhorn.io
  scope: Namespaced
  names: {kind: Backup, plural: backups, shortNames: [lhb]}
  versions:
    - name: v1beta2
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
