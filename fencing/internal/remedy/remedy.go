// Package remedy lets a driver's error say what an operator should do about it.
package remedy

import "errors"

type remedied struct {
	error
	remedy string
}

func (e *remedied) Unwrap() error { return e.error }

// With attaches a remedy to an error.
func With(err error, remedy string) error { return &remedied{err, remedy} }

// Of returns the remedy that is attached to an error, or else the usual one.
func Of(err error, usual string) string {
	var found *remedied
	if errors.As(err, &found) {
		return found.remedy
	}
	return usual
}
