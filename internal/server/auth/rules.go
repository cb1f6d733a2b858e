package auth

import (
	"cmp"

	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	reflectionpb "google.golang.org/grpc/reflection/grpc_reflection_v1"
	oldreflectionpb "google.golang.org/grpc/reflection/grpc_reflection_v1alpha"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/enum"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/internal/server/fault"
)

// audience is who may use an RPC or a route. The zero value is nobody.
type audience uint

const (
	services audience = 1 << iota
	authors
	viewers
	deployers
	operators
	// public needs no token, but refuses one that is wrong.
	public
	// probes looks at no token, so that it works without the database.
	probes
)

var audienceOf = map[pb.Role]audience{
	pb.Role_ROLE_SERVICE:  services,
	pb.Role_ROLE_AUTHOR:   authors,
	pb.Role_ROLE_VIEWER:   viewers,
	pb.Role_ROLE_DEPLOYER: deployers,
	pb.Role_ROLE_OPERATOR: operators,
}

// Rules is keyed by an RPC's full name or a route's pattern. What is not listed is closed.
var Rules = map[string]audience{
	pb.Ledger_RecordAttempt_FullMethodName:   services,
	pb.Ledger_Claim_FullMethodName:           services,
	pb.Ledger_Renew_FullMethodName:           services,
	pb.Ledger_Complete_FullMethodName:        services,
	pb.Ledger_Inspect_FullMethodName:         services,
	pb.Ledger_Attach_FullMethodName:          services,
	pb.Ledger_Resolve_FullMethodName:         services | operators,
	pb.Ledger_Status_FullMethodName:          services | viewers | operators,
	pb.Ledger_ListOperations_FullMethodName:  services | viewers | operators,
	pb.Ledger_ListSettlements_FullMethodName: services | viewers | operators,
	pb.Ledger_Erase_FullMethodName:           operators,
	// Each item also needs the rule of its own RPC.
	pb.Ledger_Batch_FullMethodName: services | viewers | operators,

	// A search and its answer span every step, so no service may ask.
	pb.Ledger_FindOperations_FullMethodName: viewers | operators,

	pb.Registry_RegisterSteps_FullMethodName: deployers | operators,
	pb.Registry_RetireStep_FullMethodName:    deployers | operators,
	pb.Registry_PauseStep_FullMethodName:     operators,
	pb.Registry_ResumeStep_FullMethodName:    operators,
	pb.Registry_GetStep_FullMethodName:       public,
	pb.Registry_ListSteps_FullMethodName:     public,
	pb.Registry_ListRevisions_FullMethodName: public,
	pb.Registry_FollowSteps_FullMethodName:   public,

	pb.Threads_ListPosts_FullMethodName: public,
	pb.Threads_AddPost_FullMethodName:   authors | operators,
	pb.Auditor_Audit_FullMethodName:     viewers | operators,

	pb.Access_CreateToken_FullMethodName:         operators,
	pb.Access_CreateExpiringToken_FullMethodName: operators,
	pb.Access_ListTokens_FullMethodName:          operators,
	pb.Access_RevokeToken_FullMethodName:         operators,

	healthpb.Health_Check_FullMethodName: probes,
	healthpb.Health_List_FullMethodName:  probes,
	healthpb.Health_Watch_FullMethodName: probes,

	reflectionpb.ServerReflection_ServerReflectionInfo_FullMethodName:    public,
	oldreflectionpb.ServerReflection_ServerReflectionInfo_FullMethodName: public,

	"GET /healthz": probes,
	"GET /readyz":  probes,
	"GET /metrics": probes,

	// The pages. Each call that a page makes also needs the rule of its RPC.
	"GET /{$}":                         public,
	"GET /workflows/{workflow}":        public,
	"GET /workflows/{workflow}/export": public,
	"POST /workflows/{workflow}":       authors | operators,
	"POST /steps/pause":                operators,
	"POST /steps/resume":               operators,
	"GET /operations":                  viewers | operators,
	"GET /operation":                   viewers | operators,
	"POST /operation":                  operators,
	"GET /audit":                       viewers | operators,
	"GET /find":                        viewers | operators,
	"GET /sign-in":                     public,
	"POST /sign-in":                    public,
	"POST /sign-out":                   probes,
	"GET /assets/{file}":               probes,
	"GET /":                            public,
}

func forbidden(format string, args ...any) error {
	return rpcerr.New(pb.Reason_REASON_FORBIDDEN, format, args...)
}

// May applies the rule of an RPC or a route.
func (id Identity) May(target string) error {
	switch allowed := Rules[target]; {
	case allowed == 0:
		return forbidden("%s is open to nobody", target)
	case id.Trusted, allowed&(public|probes|audienceOf[id.role]) != 0:
		return nil
	}
	return forbidden("a token with the role %s may not use %s", enum.Word(id.role), target)
}

// AdmitRequest applies the rules that depend on what a request holds, and signs it.
func (id Identity) AdmitRequest(req proto.Message) error {
	if err := id.checkOptions(req); err != nil {
		return err
	}
	return id.sign(req)
}

// checkOptions keeps from a role the options that make an RPC more than the role is for. Like sign,
// it goes by the names of the fields, so that it holds for every request there will be.
func (id Identity) checkOptions(req proto.Message) error {
	const needsOperator = "a token with the role deployer may not %s: that takes an operator's"
	switch id.role {
	case pb.Role_ROLE_VIEWER:
		if r, ok := req.(interface{ GetWithResult() bool }); ok && r.GetWithResult() {
			return forbidden("a token with the role viewer may not read stored results")
		}
	case pb.Role_ROLE_DEPLOYER:
		if r, ok := req.(interface{ GetAllowRerun() bool }); ok && r.GetAllowRerun() {
			return forbidden(needsOperator, "allow recorded IDs to run again")
		}
		if r, ok := req.(interface{ GetUnguard() bool }); ok && r.GetUnguard() {
			return forbidden(needsOperator, "unguard a step")
		}
	}
	return nil
}

// sign makes a request speak in the token's name, and in no other.
func (id Identity) sign(req proto.Message) error {
	if id.Name == "" {
		return nil
	}
	set := func(field protoreflect.Name) {
		m := req.ProtoReflect()
		m.Set(m.Descriptor().Fields().ByName(field), protoreflect.ValueOfString(id.Name))
	}
	if r, ok := req.(interface{ GetService() string }); ok {
		// An empty service is how an operator asks, so a service's is never left empty.
		switch service := r.GetService(); {
		case id.role == pb.Role_ROLE_SERVICE && service == "":
			set("service")
		case id.role == pb.Role_ROLE_SERVICE && service != id.Name:
			return forbidden("the token is that of service %s, which may not act as %.64q", id.Name, service)
		case id.role != pb.Role_ROLE_SERVICE && service != "":
			return forbidden("only a service's own token may act as service %.64q", service)
		}
	}
	if _, ok := req.(interface{ GetBy() string }); ok {
		set("by")
	}
	if _, ok := req.(interface{ GetAuthor() string }); ok {
		set("author")
	}
	return nil
}

// AdmitItem treats an item of a batch as its own RPC would be treated.
func (id Identity) AdmitItem(item *pb.BatchItem) error {
	admit := func(method string, req proto.Message) error { return cmp.Or(id.May(method), id.AdmitRequest(req)) }
	switch r := item.GetRequest().(type) {
	case *pb.BatchItem_RecordAttempt:
		return admit(pb.Ledger_RecordAttempt_FullMethodName, r.RecordAttempt)
	case *pb.BatchItem_Claim:
		return admit(pb.Ledger_Claim_FullMethodName, r.Claim)
	case *pb.BatchItem_Renew:
		return admit(pb.Ledger_Renew_FullMethodName, r.Renew)
	case *pb.BatchItem_Complete:
		return admit(pb.Ledger_Complete_FullMethodName, r.Complete)
	case *pb.BatchItem_Resolve:
		return admit(pb.Ledger_Resolve_FullMethodName, r.Resolve)
	case *pb.BatchItem_Inspect:
		return admit(pb.Ledger_Inspect_FullMethodName, r.Inspect)
	case *pb.BatchItem_Attach:
		return admit(pb.Ledger_Attach_FullMethodName, r.Attach)
	case *pb.BatchItem_Erase:
		return admit(pb.Ledger_Erase_FullMethodName, r.Erase)
	case *pb.BatchItem_Status:
		return admit(pb.Ledger_Status_FullMethodName, r.Status)
	}
	return fault.BadRequest("the item holds no request that this release knows")
}
