package cancellation

import (
	"strings"
	"time"
	"unicode/utf8"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
)

// Names in the public format of a token's Lease.
const (
	// defaultNamePrefix comes before the subject's UID in a Lease's name.
	defaultNamePrefix = "harvester-cancellation-"
	// labelToken is on every token, with the value "true".
	labelToken = prefix + "token"
	// finalizerUnsettled is on a token until it is settled.
	finalizerUnsettled = prefix + "unsettled"
)

const (
	formatVersion = "1"

	prefix            = "cancellation.harvesterhci.io/"
	factPrefix        = "fact." + prefix
	participantPrefix = "participant." + prefix

	keyVersion      = prefix + "version"
	keySubject      = prefix + "subject"
	keyOpened       = prefix + "opened"
	keyDeadline     = prefix + "deadline"
	keyHealthTested = prefix + "health-tested"
	keyParent       = prefix + "parent"
	keyState        = prefix + "state"
	keyCause        = prefix + "cause"
	keyReason       = prefix + "reason"
	keyCancelledBy  = prefix + "cancelled-by"
	keyCancelledAt  = prefix + "cancelled-at"
	keyTraceparent  = prefix + "traceparent"
	keyCommitReason = prefix + "commit-reason"
	keyCommittedBy  = prefix + "committed-by"
	keyCommittedAt  = prefix + "committed-at"
	keyBlockers     = prefix + "blockers"
	keyResource     = prefix + "subject-resource"
	keyAttended     = prefix + "attended-at"
	keyOutcome      = prefix + "outcome"
	keyNote         = prefix + "note"
	keySettledAt    = prefix + "settled-at"
)

// Limits, which keep a Lease well inside the 256 KiB that annotations may take.
const (
	// maxReasonBytes is where a reason, a note, or a blocker's message or remedy
	// is cut. Long text never makes a cancel fail.
	maxReasonBytes = 1024
	// maxParticipants is how many participants a token takes.
	maxParticipants = 16
	// maxFactBytes is the most that a token's facts take, names and values. There
	// may be 64 of them.
	maxFactBytes = 32 << 10
	// maxAncestors is how many tokens may stand above a child.
	maxAncestors = 8

	// maxBlockerBytes is the room for one participant's blockers, as JSON.
	maxBlockerBytes = 8 << 10
	maxFacts        = 64
)

// storedParticipant is the value of a participant's annotation.
type storedParticipant struct {
	Stage   int   `json:"stage"`
	Stopped bool  `json:"stopped,omitempty"`
	Phase   phase `json:"phase,omitempty"`
	// Call tells the last call to Do or Own from earlier ones under the same name.
	Call string `json:"call,omitempty"`
}

// storedBlocker is an item of the blockers annotation.
type storedBlocker struct {
	belay.Blocker
	Participant string `json:"participant,omitempty"`
}

func formatTime(t time.Time) string { return t.UTC().Format(metav1.RFC3339Micro) }

// clip makes text valid UTF-8, which is all that JSON carries, of at most limit
// bytes, and marks a cut.
func clip(text string, limit int) string {
	const mark = "…"
	text = strings.ToValidUTF8(text, string(utf8.RuneError))
	if len(text) <= limit {
		return text
	}
	end := limit - len(mark)
	for !utf8.RuneStart(text[end]) {
		end--
	}
	return text[:end] + mark
}
