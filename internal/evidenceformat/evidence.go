// Package evidenceformat is what the readers of stored evidence share with package fencing.
package evidenceformat

import "errors"

// DefaultNamespace is where evidence is stored unless a host says otherwise.
const DefaultNamespace = "belay-fencing"

// Label is "true" on every ConfigMap that holds evidence.
const Label = "fencing.harvesterhci.io/evidence"

// ErrUnreadable means that a stored record is malformed, or of a later version.
// It is left alone until it is revoked.
var ErrUnreadable = errors.New("the stored evidence cannot be read")
