package migration

import (
	"errors"
	"strconv"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/types"
	clocktesting "k8s.io/utils/clock/testing"
)

func TestManyMigrationsShareOneListThatIsLateEnough(t *testing.T) {
	clock := clocktesting.NewFakePassiveClock(time.Now())
	c, lists := newAttachmentIndex(clock), 0
	ask := func(migration int, over bool) (string, error) {
		nodes, err := c.after(listRequest{types.UID(strconv.Itoa(migration)), over}, func() (nodesByVolume, error) {
			lists++
			return nodesByVolume{"pv": {"list " + strconv.Itoa(lists)}}, nil
		})
		if err != nil {
			return "", err
		}
		return nodes["pv"][0], nil
	}

	if got, err := ask(0, false); got != "list 1" {
		t.Fatalf("the first to ask got %q, %v", got, err)
	}
	for migration := range 100 {
		if got, err := ask(migration, true); !errors.Is(err, errNotListed) {
			t.Fatalf("migration %d got %q, which is older than its end", migration, got)
		}
	}
	clock.SetTime(clock.Now().Add(relistInterval))
	for migration := range 100 {
		if got, err := ask(migration, true); got != "list 2" {
			t.Fatalf("migration %d got %q, %v", migration, got, err)
		}
	}
}

func TestAFailedListAnswersNobody(t *testing.T) {
	clock := clocktesting.NewFakePassiveClock(time.Now())
	c, down := newAttachmentIndex(clock), errors.New("the server is down")
	list := func() (nodesByVolume, error) { return nodesByVolume{}, down }
	for _, want := range []error{down, errNotListed} {
		if _, err := c.after(listRequest{}, list); !errors.Is(err, want) {
			t.Errorf("got %v, want %v", err, want)
		}
	}
}
