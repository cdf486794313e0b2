package kubevirt

// FactVM names, on a token, the VM or VMI that its operation works on, in the
// subject's namespace. Workflows record it, and a teardown finds tokens by it.
const FactVM = "vm"
