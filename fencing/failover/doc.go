// Package failover restarts a dead node's VMs and stateful pods elsewhere, once
// there is evidence that the node has stopped.
//
// It binds only itself. While Harvester's vm-force-reset-policy is enabled,
// Harvester releases an unfenced node on a timer of its own; a [Controller]
// warns of that, and cannot prevent it.
//
// A failover has four parts:
//
//  1. Look. When a node's Lease is late, every fencer is asked for its state.
//     "Off" is evidence, long before Kubernetes calls the node NotReady, if it
//     is read twice, no other fencer contradicts it, and its source read "on"
//     during the same boot and has never been caught wrong.
//  2. Power off, if [Options.PowerOff] allows it and every guard agrees. A token
//     can call it off until then, and the abort annotation on the Node at any time.
//  3. Release, on any valid evidence, whoever stored it: mark and taint the
//     node, force-delete its pods, and see the volumes attached elsewhere.
//  4. Return. A node that was powered off here is started. Once it is Ready and
//     clean, our own taint is lifted.
//
// Where no power source can show that the node has stopped, [Options.FenceLonghorn] and
// [Options.NetworkFenceClasses] fence its volumes at the storage instead. That moves only
// the pods whose volumes it covers, and lasts until the node reboots.
//
// With zero Options and no fencer it acts only on evidence that others store,
// such as an operator's attestation.
//
// A failover is done when each claim is attached where a pod now uses it, with no
// Longhorn migration left. A claim that nothing will use again, or whose data is
// only on the node, need only have left it. Up to 128 KiB of claims' names are kept
// for each namespace, and 512 KiB in all. The rest are released too, and the token
// says that they were not verified.
//
// A node that stops matching [Options.NodeSelector] during its failover is still
// released, but is not switched off or on. If a release stalls, the fencer is read
// again, and the evidence is revoked if the power is back. If an unready node loses
// its evidence and still has pods, the taint is lifted early, since Kubernetes would
// force those pods off under it.
package failover
