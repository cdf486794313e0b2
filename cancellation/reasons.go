package cancellation

import "github.com/belay-k8s/belay"

// ReasonParticipantLate means that a participant of an earlier stage has not
// reported that it has stopped.
const ReasonParticipantLate belay.Reason = "ParticipantLate"
