package kube

import (
	"cmp"
	"strings"
	"time"
)

// Stamp is a time as custom resources write it, which may be empty.
type Stamp string

// Time returns zero for anything but RFC 3339.
func (s Stamp) Time() time.Time {
	t, _ := time.Parse(time.RFC3339, string(s))
	return t
}

// Condition is an entry of status.conditions, in any project.
type Condition struct {
	Type    string `json:"type"`
	Status  string `json:"status"`
	Reason  string `json:"reason"`
	Message string `json:"message"`
	Changed Stamp  `json:"lastTransitionTime"`
	Updated Stamp  `json:"lastUpdateTime"`
}

// Since returns when the condition took its status, or zero.
func (c Condition) Since() time.Time { return cmp.Or(c.Changed, c.Updated).Time() }

// Text returns the reason and the message, as far as it has them.
func (c Condition) Text() string { return strings.Trim(c.Reason+": "+c.Message, ": ") }

// Conditions is a status.conditions.
type Conditions []Condition

// Get returns the condition of that type, or the zero one.
func (c Conditions) Get(conditionType string) Condition {
	for _, condition := range c {
		if condition.Type == conditionType {
			return condition
		}
	}
	return Condition{}
}
