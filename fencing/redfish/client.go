package redfish

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/belay-k8s/belay/fencing/internal/secret"
)

const (
	rootPath = "/redfish/v1/"
	// linger is how long a login or logout may outlast its call. A BMC has only
	// a few sessions, and one that is abandoned stays taken for many minutes.
	linger  = 2 * time.Second
	maxBody = 4 << 20
)

// link is Redfish's reference to another resource.
type link struct {
	Path string `json:"@odata.id"`
}

// client makes the requests of one call to a BMC.
type client struct {
	http               *http.Client
	endpoint           string
	username, password string
	// useSession is set once the BMC has turned Basic authentication down.
	useSession bool
	// token and sessionPath are those of the session, if one is open.
	token, sessionPath string
	// accepted and refused are what the BMC has said of the account.
	accepted, refused bool
}

// get reads a resource, and returns its ETag.
func (c *client) get(ctx context.Context, path string, into any) (string, error) {
	header, body, err := c.do(ctx, http.MethodGet, path, nil, "")
	if err == nil {
		err = json.Unmarshal(body, into)
	}
	return header.Get("ETag"), err
}

// do makes an authenticated request. It opens a session only for a BMC that does
// not take Basic authentication.
func (c *client) do(ctx context.Context, method, path string, payload any, etag string) (http.Header, []byte, error) {
	send := func() (http.Header, []byte, error) {
		return c.send(ctx, method, path, payload, func(req *http.Request) {
			if etag != "" {
				req.Header.Set("If-Match", etag)
			}
			c.authenticate(req)
		})
	}
	if !c.useSession {
		header, body, err := send()
		if !answered(err, http.StatusUnauthorized) {
			// Any client may read the root.
			c.accepted = c.accepted || err == nil && path != rootPath
			return header, body, err
		}
		// If it asks for Basic, the password is wrong, and a second failed login
		// would only bring the lockout nearer.
		if slices.ContainsFunc(header.Values("WWW-Authenticate"), basicChallenge.MatchString) {
			c.refused = true
			return nil, nil, err
		}
		if failure := c.logIn(ctx); failure != nil {
			// A BMC that is only busy is asked for a session straight away next time.
			c.useSession = passes(failure)
			c.refused = !c.useSession
			return nil, nil, fmt.Errorf("%w, and %w", err, failure)
		}
	} else if c.token == "" {
		if err := c.logIn(ctx); err != nil {
			c.refused = !passes(err)
			return nil, nil, err
		}
	}
	return send()
}

// passes reports whether a request failed for a reason that says nothing of the account.
func passes(err error) bool {
	var refused *refusal
	if errors.As(err, &refused) {
		return refused.status == http.StatusTooManyRequests || refused.status >= 500 && refused.status != http.StatusNotImplemented
	}
	return errors.As(err, new(*url.Error))
}

var basicChallenge = regexp.MustCompile(`(?i)(^|,)\s*Basic\b`)

func (c *client) authenticate(req *http.Request) {
	if c.useSession {
		req.Header.Set("X-Auth-Token", c.token)
	} else {
		req.SetBasicAuth(c.username, c.password)
	}
}

func (c *client) logIn(ctx context.Context) error {
	var root struct{ Links struct{ Sessions link } }
	_, body, err := c.send(ctx, http.MethodGet, rootPath, nil, func(*http.Request) {})
	if err == nil {
		err = json.Unmarshal(body, &root)
	}
	if err != nil {
		return fmt.Errorf("the service's root cannot be read: %w", err)
	}
	if root.Links.Sessions.Path == "" {
		return errors.New("it offers no sessions")
	}
	lingering, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(linger, cancel) })()
	account := struct{ UserName, Password string }{c.username, c.password}
	header, body, err := c.send(lingering, http.MethodPost, root.Links.Sessions.Path, account, func(*http.Request) {})
	if err != nil {
		return fmt.Errorf("a login failed: %w", err)
	}
	var session link
	_ = json.Unmarshal(body, &session) // it matters only if the header is missing
	if location, err := url.Parse(cmp.Or(header.Get("Location"), session.Path)); err == nil {
		c.sessionPath = location.Path
	}
	if c.token = header.Get("X-Auth-Token"); c.token == "" {
		return errors.New("a login gave no token")
	}
	c.useSession, c.accepted = true, true
	return nil
}

// logOut closes the session, if there is one, even if ctx has ended.
func (c *client) logOut(ctx context.Context) {
	if c.sessionPath == "" {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), linger)
	defer cancel()
	_, _, _ = c.send(ctx, http.MethodDelete, c.sessionPath, nil, c.authenticate) // the BMC ends it in time
}

// send makes one request. A status other than 2xx is a *refusal.
func (c *client) send(ctx context.Context, method, path string, payload any, prepare func(*http.Request)) (http.Header, []byte, error) {
	if !strings.HasPrefix(path, "/") {
		return nil, nil, errElsewhere
	}
	var content []byte
	if payload != nil {
		content, _ = json.Marshal(payload) // strings cannot fail
	}
	req, err := http.NewRequestWithContext(ctx, method, c.endpoint+path, bytes.NewReader(content))
	if err != nil {
		return nil, nil, err
	}
	req.Header.Set("Accept", "application/json")
	req.Header.Set("OData-Version", "4.0")
	if payload != nil {
		req.Header.Set("Content-Type", "application/json")
	}
	prepare(req)
	resp, err := c.http.Do(req)
	if err != nil {
		return nil, nil, explainTLS(err)
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(http.MaxBytesReader(nil, resp.Body, maxBody))
	if resp.StatusCode/100 != 2 {
		return resp.Header, nil, newRefusal(resp.StatusCode, body)
	}
	return resp.Header, body, err
}

// refusal leaves out the body of the answer, as firmware may quote the request's
// credentials there, in any encoding.
type refusal struct {
	status    int
	messageID string
}

var messageID = regexp.MustCompile(`^\w{1,32}(\.\w{1,64}){1,4}$`)

func newRefusal(status int, body []byte) *refusal {
	var answer struct{ Error struct{ Code string } }
	if json.Unmarshal(body, &answer) != nil || !messageID.MatchString(answer.Error.Code) {
		return &refusal{status: status}
	}
	return &refusal{status, answer.Error.Code}
}

func (r *refusal) Error() string {
	text := fmt.Sprintf("it answered %d %s", r.status, http.StatusText(r.status))
	if r.messageID != "" {
		text += " (" + r.messageID + ")"
	}
	return text
}

// answered reports whether err is a refusal with that status.
func answered(err error, status int) bool {
	var refused *refusal
	return errors.As(err, &refused) && refused.status == status
}

// secrets returns what must not be quoted from the BMC's answers.
func (c *client) secrets() secret.Data { return secret.Data{"password": c.password, "token": c.token} }
