package redfish

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/stmcginnis/gofish"
	"github.com/stmcginnis/gofish/common"

	"github.com/belay-k8s/belay/fencing/internal/secret"
)

const (
	// linger is how long a login or logout may outlast its call. A BMC has only
	// a few sessions, and one that is abandoned stays taken for many minutes.
	linger  = 2 * time.Second
	maxBody = 4 << 20
)

// session is one login to a BMC.
type session struct {
	api     *gofish.APIClient
	account secret.Data
}

// inSession logs in, calls use, and logs out even if ctx has ended.
func inSession(ctx context.Context, bmc BMC, account secret.Data, use func(*session) error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if account["username"] == "" || account["password"] == "" {
		return fmt.Errorf(`the Secret %s needs the keys "username" and "password"`, bmc.Secret)
	}
	trust := &tls.Config{MinVersion: tls.VersionTLS12, InsecureSkipVerify: bmc.InsecureSkipVerify}
	if ca, ok := account["ca.crt"]; ok {
		trust.RootCAs = x509.NewCertPool()
		if !trust.RootCAs.AppendCertsFromPEM([]byte(ca)) {
			return fmt.Errorf(`"ca.crt" in the Secret %s holds no PEM certificate`, bmc.Secret)
		}
	}

	lingering, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(linger, cancel) })()
	wire := &transport{ctx: lingering, endpoint: bmc.Endpoint, base: &http.Transport{TLSClientConfig: trust, DisableKeepAlives: true}}

	s := &session{account: secret.Data{"password": account["password"]}}
	config := gofish.ClientConfig{
		Endpoint: bmc.Endpoint, Username: account["username"], Password: account["password"],
		HTTPClient: &http.Client{Transport: wire},
	}
	api, err := gofish.Connect(config)
	if lacksSessions(err) {
		config.BasicAuth = true
		api, err = gofish.Connect(config)
	}
	if err != nil {
		if lingering.Err() != nil {
			err = ctx.Err()
		}
		return s.failed("log in", err)
	}
	if login, err := api.GetSession(); err == nil {
		s.account["token"] = login.Token
		defer func() {
			wire.ctx = lingering
			api.Logout()
		}()
	}
	s.api, wire.ctx = api, ctx
	return use(s)
}

// transport gives each request the context of the moment, where gofish would
// keep one for a client's life. It also keeps links and redirects, and so the
// credentials, on the BMC.
type transport struct {
	ctx      context.Context
	endpoint string
	base     http.RoundTripper
}

func (t *transport) RoundTrip(req *http.Request) (*http.Response, error) {
	if origin := req.URL.Scheme + "://" + req.URL.Host; origin != t.endpoint && origin != t.endpoint+":443" && origin+":443" != t.endpoint {
		return nil, errors.New("the BMC points to another address")
	}
	resp, err := t.base.RoundTrip(req.WithContext(t.ctx))
	if err == nil {
		resp.Body = http.MaxBytesReader(nil, resp.Body, maxBody)
	}
	return resp, err
}

// lacksSessions reports whether a login failed because the service offers none.
// gofish has only a text for a link that is missing.
func lacksSessions(err error) bool {
	return answered(err, http.StatusNotFound, http.StatusMethodNotAllowed, http.StatusNotImplemented) ||
		err != nil && strings.Contains(err.Error(), "no target provided")
}

// answered reports whether err is a refusal with one of these status codes.
func answered(err error, codes ...int) bool {
	var refusal *common.Error
	return errors.As(err, &refusal) && slices.Contains(codes, refusal.HTTPReturnedStatusCode)
}

var messageID = regexp.MustCompile(`^\w{1,32}(\.\w{1,64}){1,4}$`)

// failed describes a failed request. The body of a refusal is left out, as
// firmware may quote the request's credentials there, in any encoding.
func (s *session) failed(doing string, err error) error {
	var refusal *common.Error
	if errors.As(err, &refusal) {
		status := refusal.HTTPReturnedStatusCode
		err = fmt.Errorf("it answered %d %s", status, http.StatusText(status))
		if status == 0 {
			err = errors.New("its answer is cut short")
		} else if messageID.MatchString(refusal.Code) {
			err = fmt.Errorf("%w (%s)", err, refusal.Code)
		}
	}
	return fmt.Errorf("%s: %w", doing, s.account.RedactError(err))
}
