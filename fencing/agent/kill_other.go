//go:build !unix

package agent

import "os/exec"

// killWithChildren leaves the default, which kills only the agent: there are no
// process groups here.
func killWithChildren(*exec.Cmd) {}
