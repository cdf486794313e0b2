package redfish

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"

	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/internal/smbios"
	"github.com/belay-k8s/belay/internal/evidence"
)

// powerState is a ComputerSystem's PowerState.
type powerState string

const (
	stateOn          powerState = "On"
	stateOff         powerState = "Off"
	statePoweringOn  powerState = "PoweringOn"
	statePoweringOff powerState = "PoweringOff"
	statePaused      powerState = "Paused"
)

// system is the part of a ComputerSystem that fencing needs. Decoding no more
// than that keeps a firmware quirk in another property from blocking a failover.
type system struct {
	UUID       string
	PowerState powerState
	Actions    struct {
		Reset struct {
			Target  string   `json:"target"`
			Allowed []string `json:"ResetType@Redfish.AllowableValues"`
		} `json:"#ComputerSystem.Reset"`
	}

	client     *client
	path, etag string
}

func (c *client) readSystem(ctx context.Context, path string) (*system, error) {
	found := &system{client: c, path: path}
	var err error
	if found.etag, err = c.get(ctx, path, found); err != nil {
		return nil, fmt.Errorf("read the system: %w", err)
	}
	return found, nil
}

// findSystem returns the target's system. Among several, only the configuration
// picks one: a kubelet could report its neighbour's UUID, and have that powered off.
func (c *client) findSystem(ctx context.Context, bmc BMC, target fencing.Target) (*system, error) {
	paths := []string{bmc.System}
	if bmc.System == "" {
		var err error
		if paths, err = c.listSystems(ctx); err != nil {
			return nil, fmt.Errorf("list the systems: %w", err)
		}
	}
	if len(paths) != 1 {
		if bmc.UUID == "" {
			return nil, fmt.Errorf("it has %d systems: set the system or the uuid of node %s", len(paths), target.Node.Name)
		}
		return c.searchSystems(ctx, paths, bmc.UUID)
	}
	found, err := c.readSystem(ctx, paths[0])
	switch {
	case err != nil:
		return nil, err
	case bmc.UUID == "":
		return found, target.CheckUUID(found.UUID)
	case !smbios.Same(bmc.UUID, found.UUID):
		return nil, fmt.Errorf("%w: its UUID is %.40q, and %q is configured", evidence.ErrWrongMachine, found.UUID, bmc.UUID)
	}
	return found, nil
}

// searchSystems passes over a system that cannot be read, such as an empty slot.
func (c *client) searchSystems(ctx context.Context, paths []string, uuid string) (*system, error) {
	var matches []*system
	var unread error
	for _, path := range paths {
		switch found, err := c.readSystem(ctx, path); {
		case err != nil && c.refused:
			return nil, err
		case err != nil:
			unread = err
		case smbios.Same(uuid, found.UUID):
			matches = append(matches, found)
		}
	}
	if len(matches) != 1 {
		return nil, errors.Join(fmt.Errorf("%d of its %d systems have the UUID %s", len(matches), len(paths), uuid), unread)
	}
	return matches[0], nil
}

// maxPages ends a collection whose pages form a loop.
const maxPages = 64

func (c *client) listSystems(ctx context.Context) ([]string, error) {
	var root struct{ Systems link }
	if _, err := c.get(ctx, rootPath, &root); err != nil {
		return nil, err
	}
	if root.Systems.Path == "" {
		return nil, errors.New("the service has no Systems")
	}
	var paths []string
	next := root.Systems.Path
	for range maxPages {
		var page struct {
			Members []link
			Next    string `json:"Members@odata.nextLink"`
		}
		if _, err := c.get(ctx, next, &page); err != nil {
			return nil, err
		}
		for _, member := range page.Members {
			paths = append(paths, member.Path)
		}
		if next = page.Next; next == "" {
			return paths, nil
		}
	}
	return nil, fmt.Errorf("there are more than %d pages", maxPages)
}

func (s *system) reading() fencing.Reading {
	reading := fencing.Reading{SystemUUID: s.UUID, Detail: "PowerState is " + string(s.PowerState)}
	switch s.PowerState {
	case stateOff:
		reading.State, reading.Strength = fencing.Off, fencing.Observed
	case statePoweringOff:
		reading.State = fencing.Stopping
	case stateOn, statePoweringOn, statePaused:
		reading.State = fencing.Running
	default:
		reading.Detail = fmt.Sprintf("PowerState is %.40q, which Redfish does not define", s.client.secrets().Redact(string(s.PowerState)))
	}
	return reading
}

// forceOff is sent during PoweringOff too, which may be a graceful shutdown that
// will never end.
func (s *system) forceOff(ctx context.Context) error {
	if s.PowerState == stateOff {
		return nil
	}
	return s.reset(ctx, "ForceOff", statePoweringOff, stateOff)
}

func (s *system) start(ctx context.Context) error {
	switch s.PowerState {
	case stateOff:
		kind := "On"
		if allowed := s.Actions.Reset.Allowed; !slices.Contains(allowed, kind) && slices.Contains(allowed, "ForceOn") {
			kind = "ForceOn"
		}
		return s.reset(ctx, kind, statePoweringOn, stateOn)
	case statePoweringOff:
		return errors.New("the system is still powering off")
	}
	return nil
}

// reset asks for a change of power. Many BMCs refuse one that is under way or
// done, which is no failure.
func (s *system) reset(ctx context.Context, kind string, underWay, done powerState) error {
	if s.Actions.Reset.Target == "" {
		return errors.New("the system has no Reset action")
	}
	request := struct{ ResetType string }{kind}
	_, _, err := s.client.do(ctx, http.MethodPost, s.Actions.Reset.Target, request, s.etag)
	if answered(err, http.StatusPreconditionFailed) {
		// Some BMCs demand If-Match, and others refuse their own ETag.
		_, _, err = s.client.do(ctx, http.MethodPost, s.Actions.Reset.Target, request, "")
	}
	if err == nil {
		return nil
	}
	if !s.client.refused {
		if now, _ := s.client.readSystem(ctx, s.path); now != nil && (now.PowerState == underWay || now.PowerState == done) {
			return nil
		}
	}
	return fmt.Errorf("send %s: %w", kind, err)
}
