package failover

import (
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/belay-k8s/belay/fencing"
)

func TestBadOptions(t *testing.T) {
	bmc := stagesNamed("bmc")
	for want, opts := range map[string]Options{
		"Fencers[0] is nil":     {Fencers: []Stage{{}}},
		`two Fencers are named`: {Fencers: stagesNamed("bmc", "bmc")},
		`"bmc" is negative`:     {Fencers: []Stage{{Fencer: bmc[0].Fencer, Timeout: -1}}},
		"must not be negative":  {UnreadyGrace: -1},
		"from 1 to 99":          {MinHealthyPercent: 100},
		"needs a fencer":        {PowerOff: true, Self: "a"},
		"needs Self":            {PowerOff: true, Fencers: bmc},
		"storage needs Self":    {FenceLonghorn: true},
		`has "Ceph", which`:     {NetworkFenceClasses: []string{"Ceph"}, Self: "a"},
		"needs a Heartbeat":     {LeaveIsolatedRunning: true},
		"not a namespace":       {LockNamespace: "a/b"},
	} {
		if err := opts.withDefaults("test").check(fencing.StoreOptions{}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestTheGraceOutlastsALook(t *testing.T) {
	if got := (Options{UnreadyGrace: time.Second}).withDefaults("test").UnreadyGrace; got != 12*time.Second {
		t.Errorf("the grace is %s", got)
	}
}

func TestUnreadableJournals(t *testing.T) {
	for want, data := range map[string]map[string]string{
		`version is "2"`: {"version": "2", "failover": `{"node":"a"}`},
		"JSON":           {"version": "1", "failover": `{"node":`},
		"another node":   {"version": "1", "failover": `{"node":"b"}`},
	} {
		_, err := decodeJournal(&corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: journalName("a")}, Data: data})
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestTheLongestNodeNamesKeepTheirJournalsApart(t *testing.T) {
	stem := strings.Repeat("a.", 126)
	one, other := journalName(stem+"x"), journalName(stem+"y")
	if problems := validation.IsDNS1123Subdomain(one); one == other || len(problems) > 0 {
		t.Errorf("%q and %q: %v", one, other, problems)
	}
}
