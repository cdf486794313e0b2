// Package checkout finds files of this repository from a test or the demo.
package checkout

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
)

// Path returns the absolute path of a file, given from the repository's root.
func Path(name string) (string, error) {
	// The source's own path is of no use under -trimpath.
	_, source, _, _ := runtime.Caller(0)
	working, _ := os.Getwd()
	for _, dir := range []string{source, working} {
		for ; filepath.IsAbs(dir) && dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
			if _, err := os.Stat(filepath.Join(dir, "internal", "testbed", "go.mod")); err == nil {
				return filepath.Join(dir, filepath.FromSlash(name)), nil
			}
		}
	}
	return "", errors.New("the testbed runs only inside a clone of belay")
}
