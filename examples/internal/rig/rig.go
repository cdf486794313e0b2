// Package rig runs belay-controller as a child process in a testbed cell, for
// the demo and for tests.
package rig

import (
	"bytes"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/belay-k8s/belay/examples/manifests"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/process"
)

// Rights names the files in manifests/rbac that a controller with those roles needs.
func Rights(roles ...string) []string { return manifests.Rights(roles...) }

// Command says how to run the controller.
type Command struct {
	Program string
	Env     []string
	// Roles are passed as --roles, and choose the rights of the process. With
	// none, the flag keeps its default.
	Roles []string
	// Grants name further files in manifests/rbac, such as a fencer's.
	Grants []string
	Args   []string
}

// Controller is a running process.
type Controller struct {
	*process.Process
	// Client audits its requests.
	Client *testbed.Client

	cell *testbed.Cell
	mu   sync.Mutex
	log  []byte
}

// Start is Launch, and returns once the controller has started.
func (c Command) Start(cell *testbed.Cell) *Controller {
	controller := c.Launch(cell)
	controller.AwaitLog("msg=Started")
	return controller
}

// Launch runs the controller, confined to the cell and with only its roles'
// rights, until the cell ends.
func (c Command) Launch(cell *testbed.Cell) *Controller {
	roles, args := []string{"migration"}, []string{}
	if len(c.Roles) > 0 {
		roles, args = c.Roles, []string{"--roles", strings.Join(c.Roles, ",")}
	}
	controller := &Controller{Client: cell.Client(append(Rights(roles...), c.Grants...)...), cell: cell}
	controller.Client.Name = "belay " + strings.Join(roles, ",")
	args = slices.Concat(args, []string{
		"--kubeconfig", controller.Client.Kubeconfig(), "--namespace", cell.Namespace, "--token-namespace", cell.TokenNamespace,
		"--kubevirt-namespace", cell.TokenNamespace, "--longhorn-namespace", cell.LonghornNamespace, "--evidence-namespace", cell.EvidenceNamespace,
	}, c.Args)
	var err error
	controller.Process, err = process.Start(controller, c.Env, c.Program, args...)
	cell.Must(err)
	cell.OnClose(controller.Kill)
	return controller
}

// Write takes the process's output, and copies it to the cell's journal.
func (c *Controller) Write(output []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.log = append(c.log, output...)
	c.cell.Journal.Notef("%s: %s", c.Client.Name, bytes.TrimSpace(output))
	return len(output), nil
}

// Log returns the process's output so far.
func (c *Controller) Log() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return string(c.log)
}

// AwaitBelief waits until failover has stored its first reading of a node's power.
func (c *Controller) AwaitBelief(node string) { c.AwaitLog("note the power sources of Node " + node) }

// AwaitLog waits for output that matches, and returns the match and its groups.
func (c *Controller) AwaitLog(pattern string) (match []string) {
	wanted := regexp.MustCompile(pattern)
	c.cell.Until(fmt.Sprintf("%s to log %q", c.Client.Name, pattern), func() bool {
		select {
		case <-c.Exited():
			if !wanted.MatchString(c.Log()) {
				c.cell.Must(fmt.Errorf("%s ended: %s", c.Client.Name, c.Log()))
			}
		default:
		}
		match = wanted.FindStringSubmatch(c.Log())
		return match != nil
	})
	return match
}
