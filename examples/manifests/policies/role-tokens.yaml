# RBAC cannot limit a role to some of a namespace's Leases. This limits whoever has the
# verb only-tokens, as the roles tokens and failover do, to belay's own. An account that
# may also patch the Lease has that right from another role, and is left alone.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: belay-role-tokens
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchExpressions: [{key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-node-lease, kube-system]}]
    resourceRules:
      - {apiGroups: [coordination.k8s.io], apiVersions: ["*"], resources: [leases], operations: [CREATE, UPDATE, DELETE]}
  variables:
    - name: lease
      expression: "oldObject == null ? object.metadata : oldObject.metadata"
  validations:
    - expression: "!request.dryRun || variables.lease.name != 'belay-role-tokens-probe'"
      message: The policy is in force.
    # The last two lines are for tokens with a NamePrefix of their own.
    - expression: >-
        variables.lease.name.startsWith('harvester-cancellation-') || variables.lease.name.startsWith('belay-') ||
        !authorizer.requestResource.check('only-tokens').allowed() || authorizer.requestResource.check('patch').allowed() ||
        variables.lease.name.matches('[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}') &&
        (variables.lease.?labels['cancellation.harvesterhci.io/token'].hasValue() || variables.lease.?annotations['cancellation.harvesterhci.io/version'].hasValue())
      reason: Forbidden
      message: >-
        This account's role covers only cancellation tokens, and Leases whose names begin with "belay-".
        To let it write another Lease, grant it the verb patch on that one.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: belay-role-tokens
spec:
  policyName: belay-role-tokens
  validationActions: [Deny]
