package cancellation

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
)

// defaultWindow is the window of a Spec that gives none.
const defaultWindow = 300 * time.Second

// Spec describes a token to open. Only the subject's kind, name and UID are
// required.
type Spec struct {
	Subject Subject
	// Window is how long the token lives without renewal, rounded up to whole
	// seconds. The default is five minutes.
	Window time.Duration
	// Timeout, if positive, sets a hard deadline that long after opening.
	Timeout time.Duration
	// HealthTested says that the owner can tell whether the operation is healthy.
	// Only its call to Lapse then records a lapse, so that an owner that is merely
	// away aborts nothing.
	HealthTested bool
	// Parent is the subject UID of a token whose cancel also cancels this one. It
	// has no effect while there is no such token.
	Parent types.UID
	// Labels are put on the Lease.
	Labels map[string]string
	// Facts are small named strings. Names follow the rule for participants.
	Facts map[string]string
	// Participants are waited for by later stages even before they join.
	Participants []Participant
	// Resource is the subject's plural name, such as "gateways", for Own to watch it
	// by. The default is derived from its kind.
	Resource string

	// owned gives the participants phases.
	owned bool
}

// Change is any number of changes to a token, made in one write. Zero fields
// change nothing. The first four apply only while the token is Active, and none
// once it is settled.
type Change struct {
	// Renew starts the window again.
	Renew bool
	// Window replaces the window.
	Window time.Duration
	// Timeout sets a hard deadline that long after opening, unless there is an
	// earlier one.
	Timeout time.Duration
	// Parent attaches a token that has no parent to one.
	Parent types.UID
	// Facts are merged into the token's. An empty value removes its fact.
	Facts map[string]string
	// Report replaces that participant's last one, and enrols it if it is new.
	Report *Report
	// Reports are the same for a process that plays several participants.
	Reports []Report
}

// change is the part of the spec that could also be set later.
func (s Spec) change() Change {
	return Change{Window: s.Window, Timeout: s.Timeout, Parent: s.Parent, Facts: s.Facts}
}

// complete fills in the default, and checks the rest.
func (s *Spec) complete() error {
	s.Window = cmp.Or(s.Window, defaultWindow)
	if err := s.validate(); err != nil {
		return fmt.Errorf("open a token for %s: %w", s.Subject.Ref(), err)
	}
	return nil
}

func (s Spec) validate() error {
	problems := []error{s.change().validate()}
	if s.Subject.Kind == "" || s.Subject.Name == "" {
		problems = append(problems, errors.New("the subject needs a kind and a name"))
	}
	for _, field := range []string{s.Subject.APIVersion, s.Subject.Kind, s.Subject.Namespace, s.Subject.Name} {
		if len(field) > maxReasonBytes || !utf8.ValidString(field) {
			problems = append(problems, fmt.Errorf("the subject's %q is not UTF-8 of at most %d bytes", clip(field, 64), maxReasonBytes))
		}
	}
	for key, value := range s.Labels {
		problems = append(problems, invalid("label", key, append(validation.IsQualifiedName(key), validation.IsValidLabelValue(value)...)))
	}
	for _, participant := range s.Participants {
		problems = append(problems, validateName("participant", participant.Name))
	}
	return errors.Join(problems...)
}

func (c Change) validate() error {
	var problems []error
	if c.Window < 0 || c.Window > math.MaxInt32*time.Second {
		problems = append(problems, fmt.Errorf("the window %s is outside what a Lease holds: 1 to %d seconds", c.Window, math.MaxInt32))
	}
	if c.Timeout < 0 {
		problems = append(problems, fmt.Errorf("the timeout %s is negative", c.Timeout))
	}
	for name, value := range c.Facts {
		problems = append(problems, validateName("fact", name))
		if !utf8.ValidString(value) {
			problems = append(problems, fmt.Errorf("fact %q is not UTF-8", name))
		}
	}
	for _, report := range c.reports() {
		problems = append(problems, validateName("participant", report.Name))
	}
	return errors.Join(problems...)
}

func (c Change) reports() []Report {
	if c.Report == nil {
		return c.Reports
	}
	return append(slices.Clip(c.Reports), *c.Report)
}

// validateName checks a name that ends an annotation's key.
func validateName(what, name string) error {
	return invalid(what, name, validation.IsQualifiedName(prefix+name))
}

var outcomePattern = regexp.MustCompile(`^[A-Za-z][A-Za-z0-9]{0,62}$`)

func (o Outcome) validate() error {
	if !outcomePattern.MatchString(string(o)) {
		return fmt.Errorf("outcome %q is not a word of at most 63 letters and digits", o)
	}
	return nil
}

func invalid(what, value string, problems []string) error {
	if len(problems) == 0 {
		return nil
	}
	return fmt.Errorf("%s %q: %s", what, clip(value, 300), strings.Join(problems, "; "))
}
