package main

import (
	"errors"
	"fmt"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/evidence"
)

// exitCode is a promise to scripts: add to these, and never renumber them.
type exitCode int

const (
	exitOK exitCode = iota
	exitFailed
	exitUsage
	exitNotFound
	exitRefused
	exitBlocked
	exitLost
)

const exitCodeHelp = `Exit codes:
  0  done, or nothing is stuck
  1  a request failed
  2  the command line is wrong
  3  there is no such object, or nothing to abort
  4  too late, refused or not confirmed
  5  something is stuck, or the wait ended first
  6  the operation ended, with the outcome Lost`

type exitError struct {
	code exitCode
	err  error
}

func (e *exitError) Error() string { return e.err.Error() }
func (e *exitError) Unwrap() error { return e.err }

func fail(code exitCode, format string, args ...any) error {
	return &exitError{code: code, err: fmt.Errorf(format, args...)}
}

// exitQuietly is for a result that has been printed, and needs no error beside it.
func exitQuietly(code exitCode) error {
	if code == exitOK {
		return nil
	}
	return fail(code, "")
}

func codeOf(err error) exitCode {
	var exit *exitError
	switch {
	case err == nil:
		return exitOK
	case errors.As(err, &exit):
		return exit.code
	case errors.Is(err, cancellation.ErrNothingToAbort):
		return exitNotFound
	case errors.As(err, new(*cancellation.CommittedError)), errors.Is(err, evidence.ErrAlive):
		return exitRefused
	}
	return exitFailed
}
