// Package process starts programs that cannot outlive their parent, however it
// ends. Each has a watchdog, which waits for the end of a pipe that only the
// parent holds; that works on any Unix.
package process

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"syscall"
)

const watchdog = `{ read -r _ <&3; kill -s KILL -- -$$; } >/dev/null 2>&1 & exec "$@" 3<&-`

// Process is a running program.
type Process struct {
	cmd    *exec.Cmd
	exited chan struct{}
	err    error
}

// Start runs a program in a process group of its own, so that the parent alone
// gets Ctrl-C. Both of its streams go to output, and env adds to the environment.
func Start(output io.Writer, env []string, program string, args ...string) (*Process, error) {
	if _, err := exec.LookPath(program); err != nil {
		return nil, err
	}
	cmd := exec.Command("/bin/sh", append([]string{"-c", watchdog, "sh", program}, args...)...)
	cmd.Stdout, cmd.Stderr, cmd.Env = output, output, append(os.Environ(), env...)
	lifeline, err := startTethered(cmd)
	if err != nil {
		return nil, fmt.Errorf("start %s: %w", program, err)
	}
	p := &Process{cmd: cmd, exited: make(chan struct{})}
	go func() {
		p.err = cmd.Wait()
		_ = lifeline.Close()
		close(p.exited)
	}()
	return p, nil
}

// startTethered starts cmd with a pipe as descriptor 3, and returns its other end.
func startTethered(cmd *exec.Cmd) (*os.File, error) {
	theirs, ours, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer theirs.Close()
	cmd.ExtraFiles = []*os.File{theirs}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if err := cmd.Start(); err != nil {
		_ = ours.Close()
		return nil, err
	}
	return ours, nil
}

// PID is the program's own.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Signal sends a signal to the program.
func (p *Process) Signal(signal os.Signal) error { return p.cmd.Process.Signal(signal) }

// Exited is closed when the program has ended.
func (p *Process) Exited() <-chan struct{} { return p.exited }

// Wait returns how the program ended.
func (p *Process) Wait() error {
	<-p.exited
	return p.err
}

// Kill ends the program at once, and waits for that.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill() // It may have ended already.
	<-p.exited
}

// TempDir makes a folder that goes when remove is called, or soon after this
// process dies.
func TempDir(pattern string) (dir string, remove func(), err error) {
	if dir, err = os.MkdirTemp("", pattern); err != nil {
		return "", nil, err
	}
	// After a death, the pause lets the watchdogs stop whatever writes there.
	cmd := exec.Command("/bin/sh", "-c", `read -r _ <&3 || sleep 1; rm -rf -- "$1"`, "sh", dir)
	lifeline, err := startTethered(cmd)
	if err != nil {
		_ = os.Remove(dir)
		return "", nil, err
	}
	return dir, func() {
		_, _ = lifeline.WriteString("\n")
		_ = lifeline.Close()
		_ = cmd.Wait()
	}, nil
}
