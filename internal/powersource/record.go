// Package powersource stores which of a node's power sources have earned belief.
package powersource

import (
	"maps"
	"time"
)

// Record is what the cluster knows of a node's power sources. Real ones say off
// for an outlet that does not exist, so an off counts only from one that has said
// on, and has never said off for a machine that went on running.
type Record struct {
	Node string `json:"node"`
	// BootID is the boot that each ReadOn and ReadOff is about.
	BootID string `json:"bootID"`
	// Sources are keyed by the fencer's name.
	Sources map[string]Source `json:"sources,omitempty"`
}

// Source is what is known of one fencer.
type Source struct {
	// ReadOn is the hash of the device that read on.
	ReadOn string `json:"readOn,omitempty"`
	// ReadOff is the renewTime of the node's Lease just after the source first read
	// off. Any other renewTime is a later one.
	ReadOff string `json:"readOff,omitempty"`
	// Distrust says how the source was caught wrong. It outlasts the boot.
	Distrust string `json:"distrust,omitempty"`
}

// During returns what still holds in that boot.
func (b Record) During(bootID string) Record {
	if b.BootID == bootID {
		return b
	}
	next := Record{Node: b.Node, BootID: bootID}
	for name, source := range b.Sources {
		next = next.With(name, Source{Distrust: source.Distrust})
	}
	return next
}

// With returns a copy in which the fencer has that belief.
func (b Record) With(fencer string, source Source) Record {
	sources := map[string]Source{}
	maps.Copy(sources, b.Sources)
	if sources[fencer] = source; source == (Source{}) {
		delete(sources, fencer)
	}
	b.Sources = sources
	return b
}

// Any reports whether that holds for some source.
func (b Record) Any(holds func(Source) bool) bool {
	for _, source := range b.Sources {
		if holds(source) {
			return true
		}
	}
	return false
}

// Outlived reports whether the node has renewed its Lease since the source read off.
func (b Source) Outlived(renewed time.Time) bool {
	return b.ReadOff != "" && b.ReadOff != RenewalStamp(renewed)
}

// RenewalStamp is a renewTime as ReadOff holds it.
func RenewalStamp(renewed time.Time) string { return renewed.UTC().Format(time.RFC3339Nano) }
