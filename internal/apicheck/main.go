// Command apicheck compares the library's exported API with the baseline beside
// this file, by the rules of apidiff, and fails on an incompatible change.
//
// The baseline is Go source without bodies, one file for each package, so that a
// change to it can be reviewed. It is a module of its own to keep apidiff out of
// the others' requirements.
package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"os"

	"golang.org/x/exp/apidiff"
)

func main() {
	module := flag.String("module", "../..", "the `folder` of the module to check")
	baseline := flag.String("baseline", "baseline", "the `folder` of the baseline")
	write := flag.Bool("write", false, "rewrite the baseline first")
	flag.Parse()
	if err := run(os.Stdout, *module, *baseline, *write); err != nil {
		fmt.Fprintln(os.Stderr, "apicheck:", err)
		os.Exit(1)
	}
}

var errIncompatible = errors.New("the API has changed incompatibly; if that is meant, run `make api-baseline`")

func run(out io.Writer, moduleDir, baselineDir string, write bool) error {
	current, err := load(moduleDir)
	if err != nil {
		return err
	}
	if write {
		if err := writeBaseline(baselineDir, current.api); err != nil {
			return err
		}
	}
	old, err := readBaseline(baselineDir, current)
	if err != nil {
		return err
	}
	report := apidiff.ModuleChanges(old, current.api)
	if err := report.Text(out); err != nil {
		return err
	}
	for _, change := range report.Changes {
		if !change.Compatible {
			return errIncompatible
		}
	}
	return nil
}
