package bmc

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strconv"
)

const (
	rootPath     = "/redfish/v1"
	systemsPath  = rootPath + "/Systems"
	sessionsPath = rootPath + "/SessionService/Sessions"
	taskPath     = rootPath + "/TaskService/Tasks/1"
	resetSuffix  = "/Actions/ComputerSystem.Reset"
)

type object = map[string]any

func link(path string) object { return object{"@odata.id": path} }

// routes returns the service. Its handlers run under b.mu.
func (b *BMC) routes() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET "+rootPath, b.root)
	mux.HandleFunc("GET "+rootPath+"/{$}", b.root)
	if !b.opts.NoSessions {
		mux.HandleFunc("POST "+sessionsPath, b.login)
		mux.HandleFunc("DELETE "+sessionsPath+"/{id}", b.authenticated(b.logout))
	}
	mux.HandleFunc("GET "+systemsPath, b.authenticated(b.systems))
	mux.HandleFunc("GET "+SystemPath, b.authenticated(b.system))
	mux.HandleFunc("POST "+SystemPath+resetSuffix, b.authenticated(b.reset))
	mux.HandleFunc("GET "+taskPath, b.authenticated(b.task))
	for i, uuid := range b.opts.Neighbours {
		mux.HandleFunc("GET "+neighbourPath(i), b.authenticated(func(w http.ResponseWriter, _ *http.Request) {
			reply(w, http.StatusOK, computerSystem(neighbourPath(i), uuid, "Off"))
		}))
	}
	return mux
}

func neighbourPath(i int) string { return fmt.Sprintf("%s/%d", systemsPath, i+2) }

func (b *BMC) root(w http.ResponseWriter, _ *http.Request) {
	root := object{"@odata.id": rootPath + "/", "Id": "RootService", "RedfishVersion": "1.6.0", "Systems": link(systemsPath)}
	if !b.opts.NoSessions {
		root["Links"] = object{"Sessions": link(sessionsPath)}
	}
	reply(w, http.StatusOK, root)
}

func (b *BMC) authenticated(next http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		username, password, _ := r.BasicAuth()
		inSession := slices.Contains(slices.Collect(maps.Values(b.sessions)), r.Header.Get("X-Auth-Token"))
		if !inSession && (b.opts.NoBasic || username != Username || password != Password) {
			b.unauthorized(w, "There is no valid session.")
			return
		}
		next(w, r)
	}
}

func (b *BMC) unauthorized(w http.ResponseWriter, message string) {
	b.failures++
	if !b.opts.NoBasic {
		w.Header().Set("WWW-Authenticate", `Basic realm="Redfish"`)
	}
	refuse(w, http.StatusUnauthorized, "NoValidSession", message)
}

func (b *BMC) login(w http.ResponseWriter, r *http.Request) {
	var account struct{ UserName, Password string }
	switch err := json.NewDecoder(r.Body).Decode(&account); {
	case err != nil || account.UserName != Username || account.Password != Password:
		b.unauthorized(w, "The account is unknown.")
	case len(b.sessions) >= maxSessions:
		refuse(w, http.StatusServiceUnavailable, "SessionLimitExceeded", "Too many sessions are open.")
	default:
		b.logins++
		id := strconv.Itoa(b.logins)
		b.sessions[id] = rand.Text()
		w.Header().Set("X-Auth-Token", b.sessions[id])
		w.Header().Set("Location", sessionsPath+"/"+id)
		reply(w, http.StatusCreated, link(sessionsPath+"/"+id))
	}
}

func (b *BMC) logout(w http.ResponseWriter, r *http.Request) {
	delete(b.sessions, r.PathValue("id"))
	w.WriteHeader(http.StatusNoContent)
}

func (b *BMC) systems(w http.ResponseWriter, _ *http.Request) {
	var members []object
	for i := range b.opts.Neighbours {
		members = append(members, link(neighbourPath(i)))
	}
	members = append(members, link(SystemPath))
	reply(w, http.StatusOK, object{"@odata.id": systemsPath, "Members": members, "Members@odata.count": len(members)})
}

func (b *BMC) system(w http.ResponseWriter, _ *http.Request) {
	b.advance()
	w.Header().Set("ETag", b.etag())
	reply(w, http.StatusOK, computerSystem(SystemPath, b.opts.UUID, b.powerState()))
}

func (b *BMC) etag() string { return fmt.Sprintf(`W/"%d"`, len(b.resets)) }

func computerSystem(path, uuid, power string) object {
	system := object{
		"@odata.id":  path,
		"PowerState": power,
		"Actions": object{"#ComputerSystem.Reset": object{
			"target":                            path + resetSuffix,
			"ResetType@Redfish.AllowableValues": []string{"On", "ForceOff"},
		}},
	}
	if uuid != "" {
		system["UUID"] = uuid
	}
	return system
}

func (b *BMC) powerState() string {
	switch {
	case b.pending != nil && b.pending.on:
		return "PoweringOn"
	case b.pending != nil:
		return "PoweringOff"
	case b.machine.Powered():
		return "On"
	}
	return "Off"
}

func (b *BMC) reset(w http.ResponseWriter, r *http.Request) {
	var request struct{ ResetType string }
	err := json.NewDecoder(r.Body).Decode(&request)
	on := request.ResetType == "On"
	switch {
	case err != nil || !on && request.ResetType != "ForceOff":
		refuse(w, http.StatusBadRequest, "ActionParameterNotSupported", "That ResetType is not allowed.")
		return
	case b.opts.RequireIfMatch && r.Header.Get("If-Match") != b.etag():
		refuse(w, http.StatusPreconditionFailed, "PreconditionFailed", "The ETag does not match.")
		return
	case b.pending != nil || on == b.machine.Powered():
		refuse(w, http.StatusConflict, "ResourceInUse", "The system is in, or on its way to, that state.")
		return
	}
	b.resets = append(b.resets, request.ResetType)
	b.pending = &transition{on: on, readingsLeft: b.opts.Lag}
	if b.opts.Lag == 0 {
		b.advance()
		w.WriteHeader(http.StatusNoContent)
		return
	}
	w.Header().Set("Location", taskPath)
	reply(w, http.StatusAccepted, object{"@odata.id": taskPath, "TaskState": "Running"})
}

func (b *BMC) task(w http.ResponseWriter, _ *http.Request) {
	b.advance()
	state := "Completed"
	if b.pending != nil {
		state = "Running"
	}
	reply(w, http.StatusOK, object{"@odata.id": taskPath, "TaskState": state})
}

// advance moves a pending reset on by one reading.
func (b *BMC) advance() {
	switch pending := b.pending; {
	case pending == nil, !pending.on && b.fault == StuckPoweringOff:
	case pending.readingsLeft > 0:
		pending.readingsLeft--
	case pending.on:
		b.machine.PowerOn()
		b.pending = nil
	default:
		b.machine.PowerOff()
		b.pending = nil
	}
}

func reply(w http.ResponseWriter, status int, body object) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // the client has hung up
}

func refuse(w http.ResponseWriter, status int, id, message string) {
	reply(w, status, object{"error": object{"code": "Base.1.8." + id, "message": message}})
}
