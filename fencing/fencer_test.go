package fencing

import (
	"errors"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay/internal/evidence"
)

func TestCheckUUID(t *testing.T) {
	node := &corev1.Node{Status: corev1.NodeStatus{NodeInfo: corev1.NodeSystemInfo{SystemUUID: "00112233-4455-6677-8899-aabbccddeeff"}}}
	for uuid, matches := range map[string]bool{
		"00112233-4455-6677-8899-aabbccddeeff":   true,
		"{00112233-4455-6677-8899-AABBCCDDEEFF}": true,
		"33221100-5544-7766-8899-aabbccddeeff":   true,
		"":                                       true,
		"00000000-0000-0000-0000-000000000000":   true,
		"FFFFFFFF-FFFF-FFFF-FFFF-FFFFFFFFFFFF":   true,
		"00112233-4455-6677-8899-aabbccddee00":   false,
		"33221100-5544-7766-9988-aabbccddeeff":   false,
		"03000200-0400-0500-0006-000700080009":   true,
		"00020003-0004-0005-0006-000700080009":   true,
		"rack 4":                                 false,
	} {
		err := Target{Node: node}.CheckUUID(uuid)
		if (err == nil) != matches || (err != nil && !errors.Is(err, evidence.ErrWrongMachine)) {
			t.Errorf("%q: got %v, want a match = %t", uuid, err, matches)
		}
	}
}

func TestCovers(t *testing.T) {
	stored := time.Date(2026, 3, 1, 12, 0, 7, 0, time.UTC)
	evidence := &Evidence{Time: stored}
	for after, want := range map[time.Duration]bool{-time.Hour: true, 0: true, time.Second: false} {
		if got := evidence.Covers(stored.Add(after)); got != want {
			t.Errorf("an object made %s after it: got %t", after, got)
		}
	}
	if (*Evidence)(nil).Covers(time.Time{}) {
		t.Error("no evidence covers something")
	}
}
