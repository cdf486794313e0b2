# Keeps the target of an aborted migration from publishing its ports, without which the
# source sends nothing. It reads only the VMI that is written, so it is exact.
# belay holds the policy and the binding by their name, with a finalizer, while it relies on them.
# That is sure only beside one that they were created with, which docs/enforcement.md says how to remove.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: belay-migration-bar
  finalizers: [cancellation.harvesterhci.io/pin]
spec:
  failurePolicy: Fail
  matchConstraints:
    objectSelector:
      matchExpressions: [{key: cancellation.harvesterhci.io/barred-migration, operator: Exists}]
    resourceRules:
      - {apiGroups: [kubevirt.io], apiVersions: ["*"], resources: [virtualmachineinstances, virtualmachineinstances/status], operations: [UPDATE]}
      - {apiGroups: [coordination.k8s.io], apiVersions: [v1], resources: [leases], operations: [CREATE], resourceNames: [belay-migration-bar-probe]}
  variables:
    # KubeVirt discards belay's changes to a VMI's status, so a probe cannot try the ports.
    - name: probe
      expression: request.dryRun && object.metadata.?annotations['cancellation.harvesterhci.io/probe'].hasValue()
    - name: barred
      expression: dyn(oldObject).metadata.?labels['cancellation.harvesterhci.io/barred-migration'].orValue('none')
    - name: before
      expression: dyn(oldObject).?status.?migrationState.orValue({})
    - name: after
      expression: dyn(object).?status.?migrationState.orValue({})
  validations:
    - expression: "!variables.probe"
      message: The policy is in force.
    - expression: >-
        variables.probe ||
        variables.after.?migrationUid.orValue('') != variables.barred ||
        size(variables.after.?targetDirectMigrationNodePorts.orValue({})) == 0 ||
        variables.after.?failed.orValue(false) || variables.after.?completed.orValue(false) ||
        variables.before.?migrationUid.orValue('') == variables.barred && size(variables.before.?targetDirectMigrationNodePorts.orValue({})) > 0
      message: >-
        This migration was aborted and its target is being stopped, so it may not publish its ports.
        The bar ends with the migration. If belay has gone, delete the target pod.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: belay-migration-bar
  finalizers: [cancellation.harvesterhci.io/pin]
spec:
  policyName: belay-migration-bar
  validationActions: [Deny]
