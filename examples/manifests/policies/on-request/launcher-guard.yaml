# Force-deleting a launcher stops nothing and has KubeVirt start the VM again, so only
# those who first make sure that it has stopped may: its kubelet, belay and medik8s. belay
# is known by its role and its UID precondition together, since it may run in Harvester.
# Kubernetes' pod collector fails a pod before it deletes it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: belay-launcher-guard
spec:
  failurePolicy: Fail
  matchConstraints:
    objectSelector:
      matchLabels: {kubevirt.io: virt-launcher}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [DELETE]}
      - {apiGroups: [coordination.k8s.io], apiVersions: [v1], resources: [leases], operations: [CREATE], resourceNames: [belay-launcher-guard-probe]}
  variables:
    - name: pod
      expression: dyn(oldObject)
    - name: options
      expression: dyn(request).options
    # KubeVirt's pod for binding a volume has a launcher's label, and never a guest.
    - name: mayHoldGuest
      expression: >-
        has(variables.pod.spec.nodeName) && !(variables.pod.?status.?phase.orValue('') in ['Succeeded', 'Failed']) &&
        !variables.pod.metadata.?annotations['kubevirt.io/ephemeral-provisioning'].hasValue()
    # One that was forced before, and that a finalizer holds, has nothing left to guard.
    - name: forced
      expression: variables.options.?gracePeriodSeconds.orValue(1) == 0 && variables.pod.metadata.?deletionGracePeriodSeconds.orValue(1) != 0
  validations:
    - expression: request.resource.resource != 'leases'
      message: The policy is in force.
    - expression: >-
        request.resource.resource == 'leases' || !variables.forced || !variables.mayHoldGuest ||
        request.userInfo.username == 'system:node:' + variables.pod.spec.nodeName ||
        request.userInfo.username.matches('^system:serviceaccount:[^:]+:(self-node|fence-agents)-remediation-controller-manager$') ||
        variables.options.?preconditions.?uid.hasValue() && authorizer.requestResource.check('fence').allowed()
      messageExpression: >-
        'Nothing shows that the guest has stopped, and if it runs this gives its disks a second writer. Delete the pod without force, or power its node off and run "kubectl belay fence ' +
        variables.pod.spec.nodeName + ' --attest --reason WHY --failover". If belay has gone: "kubectl delete validatingadmissionpolicybinding belay-launcher-guard".'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: belay-launcher-guard
spec:
  policyName: belay-launcher-guard
  validationActions: [Deny]
