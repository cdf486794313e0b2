package longhorn

import (
	"net/http"
	"testing"

	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

func TestSourceTicketRemoved(t *testing.T) {
	replay(t, scenario{
		trace: "1", name: "commits",
		script: func(p *play) {
			p.publish(2)
			p.servedOn(1, 2)
			p.unpublish(1)
		},
		orders: append(order(start(2), one(ticketRemoved(1)), confirmation), one(commit, ticket("status", 1, "-"))),
		end:    onTarget, served: []int{2},
	})
}

func TestTargetTicketRemoved(t *testing.T) {
	undisturbed := one(volume("state=detaching"), volume("robustness=degraded"), volume("ownerID=node-2"), write(firstEngine, "desire=stopped"), write(original, "deleting=yes"))
	replay(t, scenario{
		trace: "2", name: "rolls back",
		script: func(p *play) {
			p.publish(2)
			p.failsClause(1)
			p.unpublish(2)
			p.failsClause(0)
		},
		orders: append(order(start(2), one(ticketRemoved(2)), rollback), one(migrationCalledOff, ticket("status", 2, "-"))),
		never:  undisturbed, end: onSource, served: []int{1},
	}, scenario{
		trace: "2b", name: "before the target is ready",
		script: func(p *play) {
			p.lh.HoldEngineStarts()
			p.request(2)
			p.settle()
			p.servedOn(1)
			p.unpublish(2)
		},
		orders: order(preparation(2), one(ticketRemoved(2)), rollback),
		never:  append(one(write(secondEngine, "current=running")), undisturbed...), end: onSource, served: []int{1},
	}, scenario{
		trace: "2c", name: "at once, so that clones appear after both fields are empty",
		script: func(p *play) {
			for range 3 {
				before := p.pause(longhorn.VolumeController)
				p.reach(before)
				p.request(2)
				p.await(func(s longhorn.State) bool { return s.Volume.Spec.MigrationNodeID != "" })
				after := p.pause(longhorn.VolumeController)
				before.Resume()
				p.reach(after)
				p.unpublish(2)
				p.await(func(s longhorn.State) bool { return s.Volume.Spec.MigrationNodeID == "" })
				after.Resume()
				p.failsClause(0)
			}
		},
		orders: order(one(migrationCalledOff, write(clone, "created"), write(secondEngine, "deleting=yes"), write(clone, "deleting=yes"))),
		never:  append(one(volume("currentMigrationNodeID=node-2")), undisturbed...), end: onSource, served: []int{1},
	})
}

func TestBothTicketsRemoved(t *testing.T) {
	replay(t, scenario{
		trace: "3a", name: "in one write commits, then detaches",
		script: func(p *play) {
			p.publish(2)
			p.Must(p.lh.Unpublish(p.ctx, vol, ""))
		},
		orders: order(start(2), confirmation, detachment(secondEngine)),
		end:    detachedWith("vol-e-1"),
	}, scenario{
		trace: "3b", name: "in turn rolls back if the controller looks in between",
		script: func(p *play) {
			p.publish(2)
			decided := p.pause(longhorn.AttachmentController)
			p.unpublish(2)
			p.reach(decided)
			p.unpublish(1)
			decided.Resume()
		},
		orders: order(one(ticketRemoved(2), ticketRemoved(1)), rollback, detachment(firstEngine)),
		never:  one(commit), end: detachedWith("vol-e-0"),
	}, scenario{
		trace: "3c", name: "before the target is ready rolls back, then detaches",
		script: func(p *play) {
			p.lh.HoldEngineStarts()
			p.request(2)
			p.settle()
			p.Must(p.lh.Unpublish(p.ctx, vol, ""))
		},
		orders: order(preparation(2), rollback, detachment(firstEngine)),
		never:  one(commit), end: detachedWith("vol-e-0"),
	})
}

func TestOrphanedTargetTicket(t *testing.T) {
	orphan := func(p *play) {
		p.publish(2)
		p.refused(p.lh.Attach(p.ctx, vol, p.node(3)), http.StatusUnprocessableEntity, "cannot have more than 2 CSI tickets")
	}
	replay(t, scenario{
		trace: "6a", name: "blocks the next migration until removed",
		script: func(p *play) {
			orphan(p)
			first := p.rests("attached healthy on node-1, migrating to node-2").Engines[1]
			p.Must(p.lh.RemoveTicket(p.ctx, vol, longhorn.TicketID(vol, p.node(2))))
			p.failsClause(0)
			p.publish(3)
			if second := p.settle().Engines[1]; second.Name != first.Name || second.UID == first.UID {
				p.t.Errorf("engine %s (%s) followed %s (%s), want the name reused", second.Name, second.UID, first.Name, first.UID)
			}
		},
		orders: order(start(2), rollback, start(3)),
		end:    migratingTo("node-3"), served: []int{1, 3},
	}, scenario{
		trace: "6b", name: "receives the volume when the source lets go",
		script: func(p *play) {
			orphan(p)
			p.unpublish(1)
			p.rests("attached healthy on node-2")
			p.publish(3)
		},
		orders: order(start(2), confirmation, one(write("Engine vol-e-2", "created"))),
		end: outcome{
			"attached healthy on node-2, migrating to node-3", "vol-e-1 running on node-2, vol-e-2 running inactive on node-3",
			"3 running inactive of vol-e-2, 3 running of vol-e-1", "node-2, node-3",
		},
		served: []int{2, 3},
	})
}

func TestThirdPartyClearsTheMigrationField(t *testing.T) {
	again := one(volume("spec.migrationNodeID=node-2"), write(secondEngine, "created"), ticket("status", 2, "satisfied=true,gen0"))
	replay(t, scenario{
		trace: "7", name: "and the migration starts again",
		script: func(p *play) {
			p.publish(2)
			p.refused(p.setMigrationNode(p.node(3)), http.StatusUnprocessableEntity, "cannot change v.Spec.MigrationNodeID")
			for range 2 {
				p.Must(p.setMigrationNode(""))
				p.settle()
			}
		},
		orders: order(start(2), rollback, again, rollback, again),
		end:    migratingTo("node-2"), served: []int{1, 2},
	})
}

func TestManagersStopped(t *testing.T) {
	const stuck = "attached healthy on node-1, migrating to node-2"
	replay(t, scenario{
		trace: "8a", name: "hold up the rollback until they return",
		script: func(p *play) {
			p.publish(2)
			p.Must(p.lh.StopManagers(p.ctx))
			p.refused(p.lh.RemoveTicket(p.ctx, vol, longhorn.TicketID(vol, p.node(2))), http.StatusInternalServerError, `failed calling webhook "mutator.longhorn.io"`)
			p.Must(p.lh.StartManagers(p.ctx))
			p.lh.HangManagers()
			p.unpublish(2)
			p.rests(stuck)
			p.Must(p.lh.StartManagers(p.ctx))
		},
		orders: order(start(2), rollback),
		end:    onSource, served: []int{1},
	}, scenario{
		trace: "8b", name: "keep the volumes that they own",
		script: func(p *play) {
			p.publish(2)
			p.Must(p.lh.StopManagers(p.ctx, p.node(1)))
			p.awaitNode(1, "ManagerPodDown")
			p.unpublish(2)
			p.rests(stuck)
			p.Must(p.lh.StartManagers(p.ctx, p.node(1)))
		},
		orders: order(start(2), rollback),
		never:  one(volume("ownerID=node-2"), volume("ownerID=node-3")), end: onSource, served: []int{1},
	}, scenario{
		trace: "8c", name: "lose the order of two removals, and commit",
		script: func(p *play) {
			p.publish(2)
			p.settle()
			p.lh.HangManagers()
			p.unpublish(2)
			p.unpublish(1)
			p.rests(stuck)
			p.Must(p.lh.StartManagers(p.ctx))
		},
		orders: order(one(ticketRemoved(2), ticketRemoved(1)), confirmation, detachment(secondEngine)),
		end:    detachedWith("vol-e-1"),
	})
}

func TestTargetTicketRemovedAndAddedAgain(t *testing.T) {
	replay(t, scenario{
		trace: "9a", name: "through a manager, which writes nothing",
		script: func(p *play) {
			p.publish(2)
			decided := p.pause(longhorn.AttachmentController)
			p.unpublish(2)
			p.reach(decided)
			p.request(2)
			decided.Resume()
			p.failsClause(0)
			p.publish(2)
		},
		orders: order(start(2), rollback, one(ticket("spec", 2, "gen0")), start(2)),
		end:    migratingTo("node-2"), served: []int{1, 2},
	}, scenario{
		trace: "9b", name: "directly reads satisfied just before its engine is deleted",
		script: func(p *play) {
			p.publish(2)
			p.settle()
			slow, decided := p.pause(longhorn.VolumeController), p.pause(longhorn.AttachmentController)
			p.reach(slow)
			p.unpublish(2)
			p.reach(decided)
			p.addDirectly(2)
			decided.Resume()
			p.await(func(s longhorn.State) bool { return s.Satisfied(longhorn.TicketID(vol, p.node(2))) })
			slow.Resume()
		},
		orders: order(one(ticket("spec", 2, "gen1"), migrationCalledOff, ticket("status", 2, "satisfied=true,gen1")), rollback[1:],
			preparation(2), one(ticket("status", 2, "satisfied=true,gen1"))),
		end: migratingTo("node-2"), served: []int{1, 2},
	}, scenario{
		trace: "9c", name: "while the old engine lingers waits for it",
		script: func(p *play) {
			p.publish(2)
			release := p.lh.HoldDeletions()
			p.unpublish(2)
			p.failsClause(4)
			p.request(2)
			s := p.rests("attached healthy on node-1, migrating to node-2")
			p.refused(p.createThirdEngine(s), http.StatusUnprocessableEntity, "would result in 3 engines")
			release()
		},
		orders: order(rollback, one(volume("spec.migrationNodeID=node-2"), volume("currentMigrationNodeID=node-2"),
			write(secondEngine, "removed"), write(secondEngine, "created"), ticket("status", 2, "satisfied=true,gen0"))),
		end: migratingTo("node-2"), served: []int{1, 2},
	}, scenario{
		trace: "9d", name: "unseen changes only its generation",
		script: func(p *play) {
			p.publish(2)
			p.settle()
			p.lh.HangManagers()
			p.unpublish(2)
			p.addDirectly(2)
			p.Must(p.lh.StartManagers(p.ctx))
		},
		orders: order(one(ticketRemoved(2), ticket("spec", 2, "gen1"), ticket("status", 2, "satisfied=true,gen1"))),
		never:  one(migrationCalledOff), end: migratingTo("node-2"), served: []int{1, 2},
	})
}
