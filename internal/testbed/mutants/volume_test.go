package mutants_test

var volumeGuards = []mutant{
	{
		guard: "volume: a silent node is not released",
		file:  "volume/attachment.go",
		old:   "(a.Fenced || a.NodeReady && !a.InUse)", new: "(a.Fenced || !a.NodeReady || !a.InUse)",
		pkg: "volume", run: "TestStepOnOneNode",
	},
	{
		guard: "volume: a mounted volume is not released",
		file:  "volume/attachment.go",
		old:   "(a.Fenced || a.NodeReady && !a.InUse)", new: "(a.Fenced || a.NodeReady)",
		pkg: "volume", run: "TestStepOnOneNode",
	},
	{
		guard: "volume: a taint is no evidence",
		file:  "volume/inspect.go",
		old:   ".Fenced = fenced[a.Node]", new: ".Fenced = fenced[a.Node] || a.OutOfService",
		pkg: "volume", run: "TestStepOnOneNode",
	},
	{
		guard: "volume: a pod keeps its volume",
		file:  "volume/attachment.go",
		old:   "return len(a.Pods) == 0 && (a.Fenced", new: "return (a.Fenced",
		pkg: "volume", run: "TestStepOnOneNode",
	},
	{
		guard: "volume: a migration's source goes last",
		file:  "volume/decide.go",
		old:   "range r.Backend.HandsOverTo(node) {", new: "range []string{} {",
		pkg: "volume/longhorn", run: "TestNoDecisionBreaksASafetyRule",
	},
	{
		guard: "volume: a write rests on a live read",
		file:  "volume/release.go",
		old:   "r.inspector.reread(ctx, v, node)", new: "r.inspector.reread(kube.Cached(ctx), v, node)",
		pkg: "volume", run: "TestStaleCachesNeitherLicenseAWriteNorMeanReleased",
	},
	{
		guard: "volume: done rests on a live read",
		file:  "volume/release.go",
		old:   "if progress.Done && len(r.client.Caches) > 0 {", new: "if false {",
		pkg: "volume", run: "TestStaleCachesNeitherLicenseAWriteNorMeanReleased",
	},
	{
		guard: "volume: the attacher's finalizer takes evidence",
		file:  "volume/decide.go",
		old:   "case !a.Fenced:", new: "case false:",
		pkg: "volume/longhorn", run: "TestNoDecisionBreaksASafetyRule",
	},
	{
		guard: "volume: the attacher's finalizer takes the backend's word",
		file:  "volume/decide.go",
		old:   "return r.Backend.Detached(node)", new: "return nil",
		pkg: "volume/longhorn", run: "TestNoDecisionBreaksASafetyRule",
	},
	{
		guard: "volume: a volume must name its claim",
		file:  "volume/volume.go",
		old:   "case v.Claim != name:", new: "case false:",
		pkg: "volume", run: "TestClaimsAreToldApart",
	},
	{
		guard: "volume: a re-created PersistentVolume is another disk",
		file:  "volume/finalizer.go",
		old:   "if v.AttachmentName(object.Spec.NodeName) != object.Name {", new: "if false {",
		pkg: "volume", run: "TestTheDetachedGuardJudgesTheDiskThatWasAttached",
	},
	{
		guard: "volume: a removal does no more than was meant",
		file:  "volume/longhorn/ticket.go",
		old:   "if effect <= intent {", new: "if true {",
		pkg: "volume/longhorn", run: "TestEffectOfRemovingATicket",
	},
	{
		guard: "volume: a foreign ticket stays",
		file:  "volume/longhorn/state.go",
		old:   "return !t.isCSI() || !t.Withdrawn", new: "return !t.isCSI() || false && !t.Withdrawn",
		pkg: "volume/longhorn", run: "TestOnlyTheDriversOwnTicketIsRemoved",
	},
	{
		guard: "volume: a ticket with a VolumeAttachment stays",
		file:  "volume/longhorn/ticket.go",
		old:   "if attachment != nil && attachment.DeletionTimestamp == nil {", new: "if false {",
		pkg: "volume", run: "TestAWriteRestsOnReadsMadeJustBeforeIt",
	},
	{
		guard: "volume: an engine that may be in use stays",
		file:  "volume/longhorn/decide.go",
		old:   "if asked || a.Object != nil || !a.Unused() {", new: "if asked || a.Object != nil {",
		pkg: "volume/longhorn", run: "TestRepairsRefuse",
	},
	{
		guard: "volume: a used volume keeps its migration field",
		file:  "volume/longhorn/decide.go",
		old:   "if !user.Stopped {", new: "if false {",
		pkg: "volume/longhorn", run: "TestRepairsRefuse",
	},
	{
		guard: "volume: a repair takes nothing from a silent node",
		file:  "volume/longhorn/decide.go",
		old:   "case orphaned && a.Unused():", new: "case orphaned:",
		pkg: "volume/longhorn", run: "TestRepairsRefuse",
	},
	{
		guard: "volume: the side to keep has a pod",
		file:  "volume/longhorn/decide.go",
		old:   "if len(kept.Pods) == 0 || kept.Leaving", new: "if kept.Leaving",
		pkg: "volume/longhorn", run: "TestRepairsRefuse",
	},
	{
		guard: "volume: a patch names the version that was read",
		file:  "internal/kube/write.go",
		old:   `metadata["uid"], metadata["resourceVersion"] = seen.GetUID(), seen.GetResourceVersion()`, new: `metadata["uid"] = seen.GetUID()`,
		pkg: "volume/longhorn", run: "TestNoDecisionBreaksASafetyRule",
	},
}
