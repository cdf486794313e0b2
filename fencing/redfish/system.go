package redfish

import (
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/stmcginnis/gofish/common"
	schema "github.com/stmcginnis/gofish/redfish"

	"github.com/belay-k8s/belay/fencing"
)

// system is the part of a ComputerSystem that fencing needs. Decoding no more
// than that keeps a firmware quirk in another property from blocking a failover.
type system struct {
	common.Entity
	UUID       string
	PowerState schema.PowerState
	Actions    struct {
		Reset struct {
			Target string `json:"target"`
		} `json:"#ComputerSystem.Reset"`
	}

	session *session
	path    string
}

func (s *session) readSystem(path string) (*system, error) {
	found := &system{session: s, path: path}
	if err := found.Get(s.api, path, found); err != nil {
		return nil, s.failed("read the system", err)
	}
	return found, nil
}

// findSystem returns the target's system: the one at path, if that is given.
func (s *session) findSystem(path string, target fencing.Target) (*system, error) {
	paths := []string{path}
	if path == "" {
		var err error
		if paths, err = s.listSystems(); err != nil {
			return nil, s.failed("list the systems", err)
		}
	}
	var matches []*system
	for _, path := range paths {
		found, err := s.readSystem(path)
		if err != nil {
			return nil, err
		}
		mismatch := target.CheckUUID(found.UUID)
		if len(paths) == 1 {
			return found, mismatch
		}
		// Among several, only a real UUID singles one out.
		if mismatch == nil && hasUUID(found.UUID) && hasUUID(target.Node.Status.NodeInfo.SystemUUID) {
			matches = append(matches, found)
		}
	}
	if len(matches) != 1 {
		return nil, fmt.Errorf("%d of its %d systems have the UUID of node %s: set BMC.System", len(matches), len(paths), target.Node.Name)
	}
	return matches[0], nil
}

func hasUUID(uuid string) bool { return strings.Trim(uuid, "0fF-{} ") != "" }

func (s *session) listSystems() ([]string, error) {
	var root struct {
		common.Entity
		Systems common.Link
	}
	if err := root.Get(s.api, common.DefaultServiceRoot, &root); err != nil {
		return nil, err
	}
	if root.Systems == "" {
		return nil, errors.New("the service has no Systems")
	}
	members, err := common.GetCollection(s.api, root.Systems.String())
	if err != nil {
		return nil, err
	}
	return members.ItemLinks, nil
}

func (s *system) reading() fencing.Reading {
	reading := fencing.Reading{SystemUUID: s.UUID, Detail: "PowerState is " + string(s.PowerState)}
	switch s.PowerState {
	case schema.OffPowerState:
		reading.State, reading.Strength = fencing.Off, fencing.Observed
	case schema.PoweringOffPowerState:
		reading.State = fencing.Stopping
	case schema.OnPowerState, schema.PoweringOnPowerState, schema.PausedPowerState:
		reading.State = fencing.Running
	default:
		reading.Detail = fmt.Sprintf("PowerState is %.40q, which Redfish does not define", s.session.account.Redact(string(s.PowerState)))
	}
	return reading
}

// forceOff is sent during PoweringOff too, which may be a graceful shutdown that
// will never end.
func (s *system) forceOff() error {
	if s.PowerState == schema.OffPowerState {
		return nil
	}
	return s.reset(schema.ForceOffResetType, schema.PoweringOffPowerState, schema.OffPowerState)
}

func (s *system) start() error {
	switch s.PowerState {
	case schema.OffPowerState:
		return s.reset(schema.OnResetType, schema.PoweringOnPowerState, schema.OnPowerState)
	case schema.PoweringOffPowerState:
		return errors.New("the system is still powering off")
	}
	return nil
}

// reset asks for a change of power. Many BMCs refuse one that is under way or
// done, which is no failure.
func (s *system) reset(kind schema.ResetType, underWay, done schema.PowerState) error {
	if s.Actions.Reset.Target == "" {
		return errors.New("the system has no Reset action")
	}
	request := struct{ ResetType schema.ResetType }{kind}
	err := s.Post(s.Actions.Reset.Target, request)
	if answered(err, http.StatusPreconditionFailed) {
		// Some BMCs demand If-Match, and others refuse their own ETag.
		s.DisableEtagMatch(true)
		err = s.Post(s.Actions.Reset.Target, request)
	}
	if err == nil {
		return nil
	}
	if now, _ := s.session.readSystem(s.path); now != nil && (now.PowerState == underWay || now.PowerState == done) {
		return nil
	}
	return s.session.failed("send "+string(kind), err)
}
