# Refuses a new migration of a VM while the token of an earlier one has no outcome.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: belay-migration-gate
spec:
  # belay is safe without the gate, so a fault in it must not stop a drain.
  failurePolicy: Ignore
  paramKind: {apiVersion: coordination.k8s.io/v1, kind: Lease}
  matchConstraints:
    resourceRules:
      - {apiGroups: [kubevirt.io], apiVersions: ["*"], resources: [virtualmachineinstancemigrations], operations: [CREATE]}
      - {apiGroups: [coordination.k8s.io], apiVersions: [v1], resources: [leases], operations: [CREATE], resourceNames: [belay-migration-gate-probe]}
  variables:
    - name: probe
      expression: request.resource.resource == 'leases'
    - name: token
      expression: params.metadata.?annotations.orValue({})
    - name: reasons
      expression: >-
        variables.token[?'cancellation.harvesterhci.io/blockers'].orValue('').findAll('"reason":"[A-Za-z]+"', 8).map(found, found.split('"')[3])
    # The first few, each once.
    - name: awaited
      expression: >-
        [0, 1, 2, 3, 4, 5, 6, 7].filter(i, i < size(variables.reasons) && variables.reasons.indexOf(variables.reasons[i]) == i).map(i, variables.reasons[i])
  matchConditions:
    - name: the-probes-lease-or-a-token-of-this-vm
      expression: >-
        request.resource.resource == 'leases' ? params.metadata.name == 'belay-migration-gate' :
        params.metadata.?annotations['fact.cancellation.harvesterhci.io/vm'].orValue('') == dyn(object).spec.vmiName
    # The abort of a storage migration makes one, which reaches no node.
    - name: not-a-hold
      expression: "!dyn(object).spec.?addedNodeSelector['cancellation.harvesterhci.io/no-such-node'].hasValue()"
  validations:
    - expression: "!variables.probe || object.metadata.annotations['cancellation.harvesterhci.io/probe'] == params.metadata.uid"
      message: The policy's tokens are stale.
    - expression: "!variables.probe"
      message: The policy is in force.
    # A token has its finalizer until it is settled, or belay is uninstalled.
    - expression: >-
        !('cancellation.harvesterhci.io/unsettled' in params.metadata.?finalizers.orValue([])) ||
        'cancellation.harvesterhci.io/outcome' in variables.token ||
        variables.token[?'fact.cancellation.harvesterhci.io/gate'].orValue('') == 'open' ||
        !variables.token['cancellation.harvesterhci.io/subject'].contains('"kind":"VirtualMachineInstanceMigration","namespace":"' + request.namespace + '"')
      messageExpression: >-
        'belay has yet to verify how the migration ' + params.spec.holderIdentity + ' of this VM ended, and a new one could lose its disks. It awaits: ' +
        (size(variables.awaited) == 0 ? 'the end of that migration and of its cleanup' : variables.awaited.join(', ')) +
        '. See "kubectl belay explain -n ' + request.namespace + ' vm/' + dyn(object).spec.vmiName + '". To migrate all the same: "kubectl -n ' +
        params.metadata.namespace + ' annotate lease ' + params.metadata.name + ' fact.cancellation.harvesterhci.io/gate=open". ' +
        'If belay has gone, for every VM: "kubectl delete validatingadmissionpolicybinding belay-migration-gate".'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: belay-migration-gate
spec:
  policyName: belay-migration-gate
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
  name: belay-migration-gate
  namespace: harvester-system
  labels: {cancellation.harvesterhci.io/token: probe}
