package agent

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/belay-k8s/belay/fencing/internal/secret"
	"github.com/belay-k8s/belay/internal/kube"
)

const (
	exitOff   = 2
	maxOutput = 64 << 10
	maxQuoted = 400
)

// command is an agent with its parameters.
type command struct {
	agent   string
	input   string
	env     []string
	secrets secret.Data
	timeout time.Duration
	// dir, if set, holds a file of credentials.
	dir string
}

func (c *command) prepare(ctx context.Context, client *kube.Client, device Device) (err error) {
	if device.Secret.Name != "" {
		if c.secrets, err = secret.Read(ctx, client, device.Secret); err != nil {
			return err
		}
	}
	given, err := merge(device.Parameters, c.secrets)
	if err = cmp.Or(err, checkCredentials(c.secrets)); err != nil {
		return fmt.Errorf("with the Secret %s, %w", device.Secret, err)
	}
	diverted, err := c.divert(given)
	c.input, c.env = given.encode(device.Parameters, c.secrets), append(environment(), diverted...)
	return err
}

func (c *command) cleanUp() {
	if c.dir != "" {
		os.RemoveAll(c.dir)
	}
}

func (c *command) status(ctx context.Context) (on bool, err error) {
	code, output, err := c.run(ctx, "status")
	switch {
	case err != nil:
		return false, err
	case strings.Contains(output, "Parse error: Ignoring"):
		return false, fmt.Errorf("it ignores a parameter: %s", c.quote(output))
	case code == 0:
		return true, nil
	case code == exitOff && strings.Contains(output, "Status: OFF"):
		// The code alone is also that of a shell or interpreter that fails.
		return false, nil
	case code == exitOff:
		return false, fmt.Errorf(`"status" exited with 2 but did not print "Status: OFF": %s`, c.quote(output))
	}
	return false, fmt.Errorf(`"status" exited with %d: %s`, code, c.quote(output))
}

func (c *command) power(ctx context.Context, on bool) error {
	action := "off"
	if on {
		action = "on"
	}
	code, output, err := c.run(ctx, action)
	if err == nil && code != 0 {
		return fmt.Errorf("%q exited with %d: %s", action, code, c.quote(output))
	}
	return err
}

// run returns the agent's exit code and all that it printed.
func (c *command) run(ctx context.Context, action string) (int, string, error) {
	ctx, cancel := context.WithTimeout(ctx, c.timeout)
	defer cancel()
	var output cappedBuffer
	cmd := exec.CommandContext(ctx, c.agent)
	// The action comes first: with none, as on input cut short, agents reboot.
	cmd.Stdin = strings.NewReader("action=" + action + "\n" + c.input)
	cmd.Env, cmd.Stdout, cmd.Stderr = c.env, &output, &output
	cmd.WaitDelay = time.Second
	killWithChildren(cmd)
	err := cmd.Run()
	var exit *exec.ExitError
	switch {
	case ctx.Err() != nil:
		return 0, "", fmt.Errorf("%q was stopped: %w", action, ctx.Err())
	case err == nil, errors.Is(err, exec.ErrWaitDelay), errors.As(err, &exit) && exit.Exited():
		return cmd.ProcessState.ExitCode(), output.String(), nil
	}
	return 0, "", fmt.Errorf("run %q: %w", action, err)
}

// quote returns the end of the output, where agents say what failed. They echo
// parameters that they do not know, passwords included.
func (c *command) quote(output string) string {
	text := strings.Join(strings.Fields(c.secrets.Redact(output)), " ")
	return fmt.Sprintf("%q", text[max(0, len(text)-maxQuoted):])
}

// cappedBuffer keeps the first maxOutput bytes.
type cappedBuffer struct {
	data []byte
	cut  bool
}

func (b *cappedBuffer) Write(p []byte) (int, error) {
	kept := min(len(p), maxOutput-len(b.data))
	b.data, b.cut = append(b.data, p[:kept]...), b.cut || kept < len(p)
	return len(p), nil
}

// String drops a line that was cut, since half a secret would escape redaction.
func (b *cappedBuffer) String() string {
	if b.cut {
		return string(b.data[:bytes.LastIndexByte(b.data, '\n')+1])
	}
	return string(b.data)
}
