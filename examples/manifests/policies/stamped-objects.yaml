# Refuses to create an object that is stamped with a cancelled token. Each API server
# judges by its own copy of the tokens, which can lag.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: belay-stamped-objects
spec:
  failurePolicy: Ignore
  paramKind: {apiVersion: coordination.k8s.io/v1, kind: Lease}
  matchConstraints:
    objectSelector:
      matchExpressions: [{key: cancellation.harvesterhci.io/stamp, operator: Exists}]
    resourceRules:
      - {apiGroups: ["*"], apiVersions: ["*"], resources: ["*"], operations: [CREATE]}
  matchConditions:
    - name: the-probes-lease-or-the-token-of-the-stamp
      expression: >-
        params.metadata.name == 'belay-stamped-objects' ? object.metadata.?name.orValue('') == 'belay-stamped-objects-probe' :
        object.metadata.labels['cancellation.harvesterhci.io/stamp'] == params.metadata.uid
  variables:
    - name: probe
      expression: params.metadata.name == 'belay-stamped-objects'
  validations:
    - expression: "!variables.probe || object.metadata.annotations['cancellation.harvesterhci.io/probe'] == params.metadata.uid"
      message: The policy's tokens are stale.
    - expression: "!variables.probe"
      message: The policy is in force.
    - expression: params.metadata.?annotations['cancellation.harvesterhci.io/state'].orValue('') != 'Cancelled'
      messageExpression: >-
        'The object belongs to an operation that was cancelled: see Lease ' + params.metadata.namespace + '/' + params.metadata.name +
        '. To create it all the same, leave out its label cancellation.harvesterhci.io/stamp.'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: belay-stamped-objects
spec:
  policyName: belay-stamped-objects
  validationActions: [Deny]
  paramRef:
    namespace: harvester-system
    selector:
      matchExpressions: [{key: cancellation.harvesterhci.io/token, operator: Exists}]
    parameterNotFoundAction: Allow
---
# No token: a policy is evaluated once for each parameter, so its probe needs one.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: belay-stamped-objects
  namespace: harvester-system
  labels: {cancellation.harvesterhci.io/token: probe}
