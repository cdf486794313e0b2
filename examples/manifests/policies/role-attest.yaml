# RBAC cannot limit a role to some content. This limits whoever has the verb
# only-attestations, as the role attest does, to attesting and revoking evidence. An
# account that may update the namespace's Leases, as the role failover and an
# administrator may, is left alone.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: belay-role-attest
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchExpressions: [{key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system]}]
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [configmaps], operations: [CREATE, DELETE]}
      - {apiGroups: [coordination.k8s.io], apiVersions: [v1], resources: [leases], operations: [CREATE]}
  matchConditions:
    - name: the-probe-or-the-role
      expression: >-
        request.dryRun && request.?name.orValue('') == 'belay-role-attest-probe' ||
        authorizer.requestResource.check('only-attestations').allowed() &&
        !authorizer.group('coordination.k8s.io').resource('leases').namespace(request.namespace).check('update').allowed()
  variables:
    - name: probe
      expression: request.dryRun && request.?name.orValue('') == 'belay-role-attest-probe'
    - name: written
      expression: dyn(object)
    # The whole record is matched, since a decoder takes the last of a repeated key.
    - name: attestation
      expression: >-
        variables.written.metadata.?labels.orValue({}) == {'fencing.harvesterhci.io/evidence': 'true'} &&
        !variables.written.metadata.name.matches('^(failover|power-sources)[.]') && !has(variables.written.metadata.finalizers) &&
        variables.written.?data.?evidence.orValue('').matches(
        r'^\{"node":"[^"\\]*"(,"(nodeUID|bootID|leaseRenewTime|readyHeartbeatTime|leaseUID)":"([^"\\]|\\.)*")*' +
        r',"state":"Off","strength":"Attested","method":"attestation"(,"(by|detail)":"([^"\\]|\\.)*")*\}$')
    # It holds a deleted Node's name, and is no sign of life.
    - name: placeholder
      expression: "!has(variables.written.spec.renewTime) && variables.written.spec.?holderIdentity.orValue('') == variables.written.metadata.name"
  validations:
    - expression: "!variables.probe"
      message: The policy is in force.
    # A role with every verb has only-attestations too, and is not meant.
    - expression: >-
        variables.probe || authorizer.requestResource.check('every-verb').allowed() || (
        request.resource.resource == 'leases' ? variables.placeholder :
        request.operation == 'CREATE' ? variables.attestation :
        oldObject.metadata.?labels['fencing.harvesterhci.io/evidence'].hasValue())
      reason: Forbidden
      message: >-
        The role attest covers only attesting and revoking evidence, as "kubectl belay fence" does them.
        Anything else takes the role failover.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: belay-role-attest
spec:
  policyName: belay-role-attest
  validationActions: [Deny]
