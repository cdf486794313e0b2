// Package version says which release a program is.
package version

import (
	"cmp"
	"runtime/debug"
)

// release is set with -ldflags -X where the build has no git checkout, as in an image.
var release string

// String returns the release or, failing that, the commit that the program was built from.
func String() string {
	var commit, dirty string
	if build, ok := debug.ReadBuildInfo(); ok {
		for _, setting := range build.Settings {
			switch {
			case setting.Key == "vcs.revision":
				commit = setting.Value[:min(12, len(setting.Value))]
			case setting.Key == "vcs.modified" && setting.Value == "true":
				dirty = "-dirty"
			}
		}
	}
	return cmp.Or(release, commit+dirty, "unknown")
}
