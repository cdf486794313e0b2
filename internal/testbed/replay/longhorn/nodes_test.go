package longhorn

import (
	"net/http"
	"testing"
)

func TestTargetDown(t *testing.T) {
	engineRequestedAgain := one(write(secondEngine, "nodeID=-", "desire=stopped"), write(secondEngine, "nodeID=node-2", "desire=running"))
	replay(t, scenario{
		trace: "4a", name: "waits, and rolls back when its ticket goes",
		script: func(p *play) {
			p.publish(2)
			p.die(2)
			p.notice(2)
			p.rests("attached degraded on node-1, migrating to node-2")
			p.unpublish(2)
		},
		orders: append(order(targetLosesPower, engineRequestedAgain, one(ticketRemoved(2)), rollback),
			one(volume("robustness=degraded"), ticket("status", 2, "satisfied=false,gen0"), ticketRemoved(2))),
		end: onSourceDegraded, served: []int{1},
	}, scenario{
		trace: "4b", name: "and the source's ticket removed ends attaching to the dead node",
		script: func(p *play) {
			p.publish(2)
			p.die(2)
			p.notice(2)
			p.unpublish(1)
		},
		orders: order(targetLosesPower, engineRequestedAgain, one(bothNodesCleared, write(secondEngine, "deleting=yes")),
			detachment(firstEngine)[1:], one(volume("spec.nodeID=node-2"), volume("state=attaching"), write(firstEngine, "nodeID=node-2"))),
		end: outcome{"attaching unknown on none→node-2", "vol-e-0 stopped→running on node-2", "2 running of vol-e-0, 1 stopped failed of vol-e-0", "node-2 waiting"},
	}, scenario{
		trace: "4c", name: "unnoticed keeps the deleted engine",
		script: func(p *play) {
			p.publish(2)
			p.die(2)
			p.unpublish(2)
			p.failsClause(4)
			p.notice(2)
		},
		orders: order(targetLosesPower, rollback, one(write(secondEngine, "removed"))),
		end:    onSourceDegraded, served: []int{1},
	}, scenario{
		trace: "4d", name: "unnoticed receives the volume, and the working engine is deleted",
		script: func(p *play) {
			p.publish(2)
			p.die(2)
			p.unpublish(1)
			p.rests("attached degraded on node-1→node-2, migrating to node-2→none")
			p.servedOn(1)
			p.notice(2)
		},
		orders: order(targetLosesPower, one(commit), switchOver),
		end:    outcome{"attached unknown on node-2", "vol-e-1 unknown→running on node-2", "2 running of vol-e-1", "node-2"},
	})
}

func TestSourceDown(t *testing.T) {
	const waiting = "attached unknown on node-1, migrating to node-2"
	sourceDies := func(p *play) {
		p.publish(2)
		p.die(1)
		p.notice(1)
		p.rests(waiting)
	}
	engineStopped := one(write(secondEngine, "nodeID=-", "desire=stopped"), ticket("status", 2, "satisfied=false,gen0"))
	replay(t, scenario{
		trace: "5a", name: "reads attached to the dead node after the rollback",
		script: func(p *play) {
			sourceDies(p)
			p.unpublish(2)
			p.failsClause(6)
			p.unpublish(1)
			p.settle()
			p.failInstanceManager(1)
		},
		orders: append(order(start(2), engineStopped, rollback, detachment(firstEngine)),
			one(write(firstEngine, "current=unknown"), volume("robustness=unknown"), ticketRemoved(2))),
		end: detachedWith("vol-e-0"),
	}, scenario{
		trace: "5b", name: "does not commit when its ticket goes",
		script: func(p *play) {
			sourceDies(p)
			p.unpublish(1)
			p.rests(waiting)
			p.unpublish(2)
		},
		orders: order(engineStopped, one(ticketRemoved(1), ticketRemoved(2)), rollback, detachment(firstEngine)),
		never:  one(commit), end: detachedWith("vol-e-0"),
	}, scenario{
		trace: "5c", name: "and its instance manager failed stays detached while two tickets remain",
		script: func(p *play) {
			sourceDies(p)
			p.failInstanceManager(1)
			p.rests("detached unknown on none")
			p.unpublish(1)
		},
		orders: order(one(write(firstEngine, "current=error"), volume("robustness=faulted"), bothNodesCleared, write(secondEngine, "deleting=yes")),
			detachment(firstEngine)[1:], one(volume("robustness=unknown"), ticketRemoved(1), volume("spec.nodeID=node-2"),
				volume("state=attaching"), volume("currentNodeID=node-2", "state=attached"))),
		end: onTargetDegraded, served: []int{2},
	}, scenario{
		trace: "5d", name: "unnoticed holds up the rollback",
		script: func(p *play) {
			p.publish(2)
			p.die(1)
			p.unpublish(2)
			p.rests("attached healthy on node-1, migrating to node-2")
			p.notice(1)
		},
		orders: order(one(ticketRemoved(2)), rollback),
		end:    outcome{"attached unknown on node-1", "vol-e-0 unknown→running on node-1", "2 running of vol-e-0, 1 unknown→running of vol-e-0", "node-1"},
	}, scenario{
		trace: "5e", name: "without a replica commits when its ticket goes", nodes: 4,
		script: func(p *play) {
			sourceDies(p)
			p.unpublish(1)
		},
		orders: order(one(volume("robustness=unknown"), commit), switchOver, one(volume("robustness=healthy"))),
		end:    onTarget, served: []int{2},
	})
}

func TestVMRestartsElsewhere(t *testing.T) {
	replay(t, scenario{
		name: "when the old ticket goes first",
		script: func(p *play) {
			p.die(1)
			p.notice(1)
			p.unpublish(1)
			p.publish(2)
		},
		orders: order(detachment(firstEngine), one(volume("spec.nodeID=node-2"), volume("currentNodeID=node-2", "state=attached"))),
		never:  one(volume("spec.migrationNodeID=node-2")),
		end:    onTargetDegraded, served: []int{2},
	}, scenario{
		name: "only once the instance manager fails, when the new ticket comes first",
		script: func(p *play) {
			p.die(1)
			p.notice(1)
			p.request(2)
			p.settle()
			p.unpublish(1)
			p.rests("attached unknown on node-1, migrating to none→node-2")
			p.failInstanceManager(1)
		},
		orders: order(one(volume("spec.migrationNodeID=node-2"), ticketRemoved(1), volume("robustness=faulted"), bothNodesCleared, volume("spec.nodeID=node-2"))),
		end:    onTargetDegraded, served: []int{2},
	}, scenario{
		name: "is refused when the instance manager fails first",
		script: func(p *play) {
			p.die(1)
			p.notice(1)
			p.failInstanceManager(1)
			p.refused(p.lh.Attach(p.ctx, vol, p.node(2)), http.StatusUnprocessableEntity, "cannot have second CSI ticket")
		},
		orders: order(one(volume("robustness=faulted"), volume("state=detached"), volume("spec.nodeID=node-1"), volume("state=attaching"))),
		end:    outcome{"attaching unknown on none→node-1", "vol-e-0 stopped→running on node-1", "2 running of vol-e-0, 1 stopped failed of vol-e-0", "node-1 waiting"},
	})
}
