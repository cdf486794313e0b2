package failover

import "github.com/belay-k8s/belay"

// Reasons why a node is not fenced, beside [belay.ReasonFencingRequired].
const (
	// ReasonNodeSilent: the node's Lease is late, but it has not been unready for
	// the grace period.
	ReasonNodeSilent belay.Reason = "NodeSilent"
	// ReasonTooFewHealthy: so many nodes are silent that the fault may be elsewhere.
	ReasonTooFewHealthy belay.Reason = "TooFewHealthyNodes"
	// ReasonQuorum: the control plane cannot spare the node.
	ReasonQuorum belay.Reason = "ControlPlaneQuorum"
	// ReasonOwnNode: the controller runs on the node.
	ReasonOwnNode belay.Reason = "OwnNode"
	// ReasonExcluded: the node is excluded, cordoned or in maintenance.
	ReasonExcluded belay.Reason = "NodeExcluded"
	// ReasonLocked: someone else holds the node's lock, or the control plane's.
	ReasonLocked belay.Reason = "NodeLocked"
	// ReasonCalledOff: the token was cancelled before the power-off, or the Node
	// has the abort annotation.
	ReasonCalledOff belay.Reason = "FailoverCalledOff"
	// ReasonHeartbeatAlive: the node still writes its second heartbeat.
	ReasonHeartbeatAlive belay.Reason = "HeartbeatAlive"
	// ReasonHeartbeatUnknown: the second heartbeat is unreadable, or has not been
	// watched for long enough.
	ReasonHeartbeatUnknown belay.Reason = "HeartbeatUnknown"
	// ReasonFencerFailed: a fencer cannot read or switch the machine's power.
	ReasonFencerFailed belay.Reason = "FencerFailed"
	// ReasonWrongMachine: a power source answers for another machine.
	ReasonWrongMachine belay.Reason = "WrongMachine"
	// ReasonPowerOffPending: a power-off was asked for, and is not confirmed.
	ReasonPowerOffPending belay.Reason = "PowerOffPending"
	// ReasonFencersExhausted: every fencer has passed its time limit.
	ReasonFencersExhausted belay.Reason = "FencersExhausted"
	// ReasonReadingsConflict: one fencer says that the machine is off, and another
	// that it runs.
	ReasonReadingsConflict belay.Reason = "ReadingsConflict"
	// ReasonSourceUnverified: a fencer has not read on during this boot of the node,
	// so its off does not count. It is also a Warning Event while the node is healthy.
	ReasonSourceUnverified belay.Reason = "PowerSourceUnverified"
	// ReasonSourceDistrusted: a fencer once read off for the node while it ran. It is
	// also a Warning Event while the node is healthy.
	ReasonSourceDistrusted belay.Reason = "PowerSourceDistrusted"
	// ReasonAssumedNotAllowed: a fencer can give only assumed evidence.
	ReasonAssumedNotAllowed belay.Reason = "AssumedEvidenceNotAllowed"
	// ReasonVolumeNotFenced: a pod stays, since one of its volumes cannot be fenced at
	// the storage. It is also a Warning Event while the node is healthy.
	ReasonVolumeNotFenced belay.Reason = "VolumeNotFenced"
	// ReasonStorageFencePending: a fence at the storage waits for its backend.
	ReasonStorageFencePending belay.Reason = "StorageFencePending"
	// ReasonRebootRequired: a node that was fenced at the storage is back on the same boot.
	ReasonRebootRequired belay.Reason = "RebootRequired"
	// ReasonUnfencedRelease: Harvester will release the node without evidence.
	ReasonUnfencedRelease belay.Reason = "HarvesterReleasesUnfenced"
)

// Reasons why a release or a return is not finished, beside those of packages
// volume and volume/longhorn.
const (
	// ReasonPodRemains: a pod that must go is still in the API.
	ReasonPodRemains belay.Reason = "PodRemains"
	// ReasonPodTolerates: a pod with a claim tolerates the out-of-service taint.
	ReasonPodTolerates belay.Reason = "PodToleratesOutOfService"
	// ReasonVMIRemains: KubeVirt still shows a VMI on the node.
	ReasonVMIRemains belay.Reason = "VMIRemains"
	// ReasonReplacementPending: a workload has no pod with its volumes elsewhere.
	ReasonReplacementPending belay.Reason = "ReplacementPending"
	// ReasonDataOnNode: a claim's data is only on the fenced node. It is a warning,
	// and does not hold up the outcome.
	ReasonDataOnNode belay.Reason = "DataOnFencedNode"
	// ReasonNodeNotReady: the node has yet to come back.
	ReasonNodeNotReady belay.Reason = "NodeNotReady"
)
