powerOff: true
unreadyGrace: 45s
minHealthyPercent: 60
heartbeat:
  directory: /heartbeat
fencers:
  - redfish:
      node-1: {endpoint: "https://bmc-1.example", secret: bmc-1}
      node-2: {endpoint: "https://bmc-2.example", secret: bmc-2}
  - name: pdus
    timeout: 30s
    agent:
      node-1:
        - agent: fence_apc_snmp
          outlet: true
          secret: pdu
          parameters: {ip: pdu-a.example, plug: 010}
        - agent: fence_apc_snmp
          outlet: true
          secret: pdu
          parameters: {ip: pdu-b.example, plug: 010}
  - seeder: {}
  - medik8s:
      kind: FenceAgentsRemediation
      namespace: fence-agents-remediation
      template: ipmi
