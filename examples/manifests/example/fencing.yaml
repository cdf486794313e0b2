# Each Secret is in belay-fencing, with the keys username, password and ca.crt.
powerOff: false
fencers:
  - redfish:
      node-1: {endpoint: "https://bmc-1.example", secret: bmc-1}
      node-2: {endpoint: "https://bmc-2.example", secret: bmc-2}
      node-3: {endpoint: "https://bmc-3.example", secret: bmc-3}
