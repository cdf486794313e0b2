package cancellation

import "github.com/belay-k8s/belay"

// Reasons why a token waits for a participant.
const (
	// ReasonParticipantLate: it has not joined, or has not reported that it has stopped.
	ReasonParticipantLate belay.Reason = "ParticipantLate"
	// ReasonParticipantFailed: its call to Do or Own ended before its part was over.
	ReasonParticipantFailed belay.Reason = "ParticipantFailed"
)
