# The out-of-service taint has Kubernetes detach a node's disks, so only those who first
# make sure that the node is off may add it: medik8s, and belay if the Node bears its mark of
# evidence and has not outlived that. belay is known by its role and its taint's value
# together, since it may run in Harvester, under Harvester's account.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: belay-taint-guard
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [UPDATE]}
      - {apiGroups: [coordination.k8s.io], apiVersions: [v1], resources: [leases], operations: [CREATE], resourceNames: [belay-taint-guard-probe]}
  matchConditions:
    - name: the-probe-or-a-new-taint
      expression: >-
        request.resource.resource == 'leases' ||
        dyn(object).spec.?taints.orValue([]).exists(t, t.key == 'node.kubernetes.io/out-of-service') &&
        !dyn(oldObject).spec.?taints.orValue([]).exists(t, t.key == 'node.kubernetes.io/out-of-service')
  variables:
    - name: status
      expression: dyn(oldObject).status
    - name: evidence
      expression: >-
        object.metadata.?annotations['fencing.harvesterhci.io/fenced-boot'] == optional.of(variables.status.?nodeInfo.?bootID.orValue('')) &&
        !variables.status.?conditions.orValue([]).exists(c, c.type == 'Ready' && c.status == 'True')
  validations:
    - expression: request.resource.resource != 'leases'
      message: The policy is in force.
    - expression: >-
        request.resource.resource == 'leases' ||
        request.userInfo.username.matches('^system:serviceaccount:[^:]+:(self-node|fence-agents)-remediation-controller-manager$') ||
        variables.evidence &&
        dyn(object).spec.taints.all(t, t.key != 'node.kubernetes.io/out-of-service' || t.?value.orValue('') == 'belay') &&
        authorizer.requestResource.check('fence').allowed()
      messageExpression: >-
        'Nothing shows that the node is off, and if it runs this gives its disks a second writer. Power it off, then run "kubectl belay fence ' +
        object.metadata.name + ' --attest --reason WHY --failover". If belay has gone: "kubectl delete validatingadmissionpolicybinding belay-taint-guard".'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: belay-taint-guard
spec:
  policyName: belay-taint-guard
  validationActions: [Deny]
