package main

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

var library = map[string]string{
	"go.mod": "module example.test/lib\n\ngo 1.22\n",
	"lib.go": `package lib

type Reason string

const Stuck Reason = "Stuck"

const Limit = 8

type Ref struct{ Name string; hidden int }

func (Ref) String() string { return "" }

type Cache interface{ Get(key string) any }

type Box[T any] struct{ Item T }

func (*Box[T]) Put(T) {}
`,
	"sub/sub.go": `package sub

import "example.test/lib"

type Alias = Manager

type Manager struct{ lib.Ref; locks []int }

func New(ref lib.Ref) *Manager { return nil }
`,
	"internal/x/x.go": "package x\n\nfunc Private() {}\n",
}

func TestChanges(t *testing.T) {
	baseline := t.TempDir()
	check := func(t *testing.T, write bool, old, replacement string) (string, error) {
		dir := t.TempDir()
		for name, text := range library {
			path := filepath.Join(dir, name)
			if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(strings.Replace(text, old, replacement, 1)), 0o644)); err != nil {
				t.Fatal(err)
			}
		}
		var out strings.Builder
		err := run(&out, dir, baseline, write)
		return out.String(), err
	}
	if _, err := check(t, false, "", ""); err == nil {
		t.Error("a missing baseline passes")
	}
	if report, err := check(t, true, "", ""); report != "" || err != nil {
		t.Fatalf("a new baseline gives %v:\n%s", err, report)
	}
	for _, change := range []struct {
		old, replacement, report string
		want                     error
	}{
		{"Private", "Renamed", "", nil},
		{"locks []int", "locks map[int]int", "", nil},
		{"Name string;", "Name, Kind string;", "Ref.Kind: added", nil},
		{"func New", "func Make", "New: removed", errIncompatible},
		{"ref lib.Ref)", "ref *lib.Ref)", "New: changed", errIncompatible},
		{`= "Stuck"`, `= "Wedged"`, "Stuck: value changed", errIncompatible},
		{"hidden int", "hidden []int", "old is comparable, new is not", errIncompatible},
		{"func (Ref)", "func (*Ref)", "Ref.String: removed", errIncompatible},
		{"any }", "any; Len() int }", "Cache.Len: added", errIncompatible},
		{"package sub", "//go:build ignore\n\npackage sub", "sub: removed", errIncompatible},
	} {
		t.Run(change.old, func(t *testing.T) {
			report, err := check(t, false, change.old, change.replacement)
			if !errors.Is(err, change.want) || !strings.Contains(report, change.report) || change.report == "" && report != "" {
				t.Errorf("got %v, want %v and %q:\n%s", err, change.want, change.report, report)
			}
		})
	}
}
