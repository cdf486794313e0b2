//go:build unix

package agent

import (
	"os/exec"
	"syscall"
)

// killWithChildren makes a cancellation end the agent's whole process group: a
// surviving ipmitool could still switch the machine.
func killWithChildren(cmd *exec.Cmd) {
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
}
