// Carries the model's packets over ns-3 devices and channels. It holds no protocol logic.

#include "ns3/boolean.h"
#include "ns3/channel.h"
#include "ns3/error-model.h"
#include "ns3/mac48-address.h"
#include "ns3/net-device.h"
#include "ns3/node.h"
#include "ns3/pcap-file-wrapper.h"
#include "ns3/pointer.h"
#include "ns3/scheduler.h"
#include "ns3/simulator.h"
#include "ns3/traced-callback.h"

#include <functional>
#include <stdexcept>
#include <unordered_map>
#include <vector>

namespace testbed
{
using namespace ns3;

struct Timed
{
    int64_t timePs, code;
};

// Filled in from Python: the compiled model, its calendar, and the layout of its event codes.
struct Model
{
    int64_t step, push, pop, describe; // function addresses
    int64_t world, outbox, calendar, taken; // the last is the Timed that the calendar gave last
    int64_t tagBits, kindShift, arrival, corrupted;
    std::function<std::string(int64_t packet)> frame;
    bool raised, changed; // the model failed; a user changed a delay or a tap
} model;

template <typename... Words>
inline int64_t Call(int64_t function, Words... words)
{
    return reinterpret_cast<int64_t (*)(Words...)>(function)(words...);
}

inline int64_t Tag(int64_t code) { return code & ((int64_t{1} << model.tagBits) - 1); }
inline int64_t Subject(int64_t code)
{
    return (code & ((int64_t{1} << model.kindShift) - 1)) >> model.tagBits;
}

class Device;
std::vector<Device*> devices; // by port; their nodes own them

// The model's events differ only in their codes, which the calendar keeps, so one object serves.
struct ModelEvent final : EventImpl
{
    int64_t code; // of the one being scheduled or run
    void Notify() override;
};

Ptr<ModelEvent> modelEvent = Create<ModelEvent>();
std::unordered_map<int64_t, Ptr<Packet>> materialised; // on tapped links, by the model's packet

// What a packet needs of its device and channel. Large fabrics' objects do not fit in the cache.
struct Lane
{
    int64_t delayPs;
    uint32_t farNode;
    bool tapped; // at either end
};
std::vector<Lane> lanes; // by port

// Returns to Python, which has the lanes read again.
void NoteChange()
{
    model.changed = true;
    Simulator::Stop();
}

inline bool IsArrival(int64_t code) { return code >> model.kindShift == model.arrival; }
inline uint32_t Context(int64_t code)
{
    return IsArrival(code) ? lanes[Subject(code)].farNode : Simulator::NO_CONTEXT;
}

inline void ScheduleModel(int64_t code, int64_t delayPs)
{
    modelEvent->code = code;
    EventImpl* owned = GetPointer(modelEvent);
    Simulator::ScheduleWithContext(Context(code), TimeStep(delayPs), owned);
}

// Orders ties by the model's key. Other events go first, in the order they were scheduled.
class KeyedScheduler : public Scheduler
{
  public:
    static TypeId GetTypeId()
    {
        static TypeId id =
            TypeId("testbed::KeyedScheduler").SetParent<Scheduler>().AddConstructor<KeyedScheduler>();
        return id;
    }
    void Insert(const Event& event) override
    {
        bool isOurs = event.impl == PeekPointer(modelEvent);
        int64_t code = isOurs ? modelEvent->code : event.key.m_uid;
        if (!Call(model.push, model.calendar, int64_t(event.key.m_ts), code))
            throw std::length_error("too many ns-3 events at once; schedule them as the run goes");
        if (!isOurs)
            m_others[code] = event;
        ++m_count;
    }
    bool IsEmpty() const override { return m_count == 0; }
    Event RemoveNext() override
    {
        --m_count;
        while (true)
        {
            Call(model.pop, model.calendar, model.world);
            auto [timePs, code] = *reinterpret_cast<const Timed*>(model.taken);
            if (code >> model.kindShift != 0)
            {
                modelEvent->code = code;
                // ns-3 tells which events of this instant have run by the uid, so it stands still.
                return {PeekPointer(modelEvent), {uint64_t(timePs), m_lastUid, Context(code)}};
            }
            if (auto other = m_others.extract(code))
            {
                m_lastUid = other.mapped().key.m_uid;
                return other.mapped();
            }
        }
    }
    Event PeekNext() const override { throw std::logic_error("real-time runs are not supported"); }
    void Remove(const Event& event) override { m_count -= m_others.erase(event.key.m_uid); }

  private:
    std::unordered_map<int64_t, Event> m_others;
    int64_t m_count = 0;
    uint32_t m_lastUid = 0;
};

class Link : public Channel
{
  public:
    static TypeId GetTypeId()
    {
        static TypeId id = TypeId("testbed::Link").SetParent<Channel>().AddAttribute(
            "Delay", "Propagation delay", TimeValue(Time(0)),
            MakeTimeAccessor(&Link::SetDelay, &Link::GetDelay), MakeTimeChecker(Time(0)));
        return id;
    }
    std::size_t GetNDevices() const override { return 2; }
    Ptr<NetDevice> GetDevice(std::size_t end) const override;
    void SetDelay(Time delay) { m_delay = delay, NoteChange(); }
    Time GetDelay() const { return m_delay; }

    int64_t firstPort;

  private:
    Time m_delay;
};

struct Source : TracedCallback<Ptr<const Packet>>
{
    void ConnectWithoutContext(const CallbackBase& callback)
    {
        TracedCallback::ConnectWithoutContext(callback), NoteChange();
    }
    void Connect(const CallbackBase& callback, std::string path)
    {
        TracedCallback::Connect(callback, path), NoteChange();
    }
};

class Device : public NetDevice
{
  public:
    static TypeId GetTypeId()
    {
        const char* signature = "ns3::Packet::TracedCallback";
        static TypeId id =
            TypeId("testbed::Device")
                .SetParent<NetDevice>()
                .AddAttribute("ReceiveErrorModel", "Corrupts arriving packets", PointerValue(),
                              MakePointerAccessor(&Device::SetErrors, &Device::GetErrors),
                              MakePointerChecker<ErrorModel>())
                .AddTraceSource("PhyTxBegin", "Any frame starts to leave",
                                MakeTraceSourceAccessor(&Device::m_txBegin), signature)
                .AddTraceSource("DataTx", "A data packet starts to leave",
                                MakeTraceSourceAccessor(&Device::m_dataTx), signature)
                .AddTraceSource("PhyRxEnd", "A frame has arrived",
                                MakeTraceSourceAccessor(&Device::m_rxEnd), signature)
                .AddTraceSource("PhyRxDrop", "The error model corrupted a frame",
                                MakeTraceSourceAccessor(&Device::m_rxDrop), signature);
        return id;
    }

    bool Listen(const std::string& source, std::function<void(Ptr<const Packet>)> listener)
    {
        return TraceConnectWithoutContext(source, Callback<void, Ptr<const Packet>>(listener));
    }
    void WritePcap(Ptr<PcapFileWrapper> file, int64_t fromPs, int64_t untilPs)
    {
        m_pcap = file, m_fromPs = fromPs, m_untilPs = untilPs;
    }
    bool IsTapped() const
    {
        return m_pcap || m_errors || !m_txBegin.IsEmpty() || !m_dataTx.IsEmpty() ||
               !m_rxEnd.IsEmpty() || !m_rxDrop.IsEmpty();
    }

    void SetErrors(Ptr<ErrorModel> errors) { m_errors = errors, NoteChange(); }
    Ptr<ErrorModel> GetErrors() const { return m_errors; }

    void Transmit(int64_t packetId, int64_t nowPs)
    {
        materialised[packetId] = Materialise(packetId, nowPs);
    }
    bool Receive(Ptr<Packet> packet)
    {
        bool corrupt = m_errors && m_errors->IsCorrupt(packet);
        (corrupt ? m_rxDrop : m_rxEnd)(packet);
        return !corrupt;
    }

    void SetIfIndex(const uint32_t index) override { m_index = index; }
    uint32_t GetIfIndex() const override { return m_index; }
    Ptr<Channel> GetChannel() const override { return link; }
    Ptr<Node> GetNode() const override { return m_node; }
    void SetNode(Ptr<Node> node) override { m_node = PeekPointer(node); }
    void SetAddress(Address address) override { m_address = address; }
    Address GetAddress() const override { return m_address; }
    bool SetMtu(const uint16_t) override { return false; }
    uint16_t GetMtu() const override { return UINT16_MAX; }
    bool IsLinkUp() const override { return true; }
    bool IsPointToPoint() const override { return true; }
    bool IsBroadcast() const override { return false; }
    bool IsMulticast() const override { return false; }
    bool IsBridge() const override { return false; }
    bool NeedsArp() const override { return false; }
    bool SupportsSendFrom() const override { return false; }
    Address GetBroadcast() const override { return Mac48Address::GetBroadcast(); }
    Address GetMulticast(Ipv4Address group) const override { return Mac48Address::GetMulticast(group); }
    Address GetMulticast(Ipv6Address group) const override { return Mac48Address::GetMulticast(group); }
    // Only the model sends on these devices.
    bool Send(Ptr<Packet>, const Address&, uint16_t) override { return false; }
    bool SendFrom(Ptr<Packet>, const Address&, const Address&, uint16_t) override { return false; }
    void AddLinkChangeCallback(Callback<void>) override {}
    void SetReceiveCallback(ReceiveCallback) override {}
    void SetPromiscReceiveCallback(PromiscReceiveCallback) override {}

    Ptr<Link> link;

  private:
    Ptr<Packet> Materialise(int64_t packetId, int64_t nowPs)
    {
        int64_t signedSize = Call(model.describe, model.world, packetId);
        Ptr<Packet> packet;
        if (m_pcap && m_fromPs <= nowPs && nowPs < m_untilPs)
        {
            std::string bytes = model.frame(packetId);
            packet = Create<Packet>(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size());
            m_pcap->Write(Simulator::Now(), packet);
        }
        else
            packet = Create<Packet>(std::abs(signedSize));
        m_txBegin(packet);
        if (signedSize > 0)
            m_dataTx(packet);
        return packet;
    }

    Node* m_node = nullptr;
    uint32_t m_index = 0;
    Address m_address;
    Ptr<ErrorModel> m_errors;
    Ptr<PcapFileWrapper> m_pcap;
    int64_t m_fromPs = 0, m_untilPs = 0;
    Source m_txBegin, m_dataTx, m_rxEnd, m_rxDrop;
};

Ptr<NetDevice> Link::GetDevice(std::size_t end) const { return devices[firstPort + end]; }

inline void Post(int64_t count, int64_t nowPs)
{
    const Timed* outbox = reinterpret_cast<const Timed*>(model.outbox);
    for (const Timed* out = outbox; out != outbox + count; ++out)
    {
        int64_t delayPs = out->timePs - nowPs;
        if (IsArrival(out->code))
        {
            const Lane& lane = lanes[Subject(out->code)];
            if (lane.tapped)
                devices[Subject(out->code)]->Transmit(Tag(out->code), nowPs);
            delayPs += lane.delayPs;
        }
        ScheduleModel(out->code, delayPs);
    }
}

void ModelEvent::Notify()
{
    int64_t delivered = code, nowPs = reinterpret_cast<const Timed*>(model.taken)->timePs;
    if (!materialised.empty() && IsArrival(delivered))
        if (auto packet = materialised.extract(Tag(delivered)))
            if (!devices[Subject(delivered) ^ 1]->Receive(packet.mapped()))
                delivered += (model.corrupted - model.arrival) << model.kindShift;
    int64_t result = Call(model.step, model.world, nowPs, delivered);
    model.raised = result == 0;
    if (result != 0)
        Post(std::abs(result) - 1, nowPs);
    if (result <= 0)
        Simulator::Stop();
}

void Begin()
{
    if (Time::GetResolution() != Time::PS)
        Time::SetResolution(Time::PS);
    Simulator::SetScheduler(ObjectFactory(KeyedScheduler::GetTypeId().GetName()));
}

std::vector<Ptr<Node>> nodes;

void AddNodes(int count)
{
    for (int node = 0; node < count; ++node)
        nodes.push_back(CreateObject<Node>());
}

void AddLink(uint32_t a, uint32_t b, int64_t delayPs)
{
    Ptr<Link> link = CreateObject<Link>();
    link->SetDelay(TimeStep(delayPs));
    link->firstPort = devices.size();
    for (auto [near, far] : {std::pair{a, b}, std::pair{b, a}})
    {
        Ptr<Device> device = CreateObject<Device>();
        device->link = link;
        lanes.push_back({delayPs, nodes[far]->GetId(), false});
        nodes[near]->AddDevice(device);
        devices.push_back(PeekPointer(device));
    }
}

// Brings the lanes up to date, and returns the links whose delay or tap has changed.
std::vector<int> ReadChanges()
{
    std::vector<int> links;
    for (std::size_t port = 0; port < lanes.size(); port += 2)
    {
        int64_t delayPs = devices[port]->link->GetDelay().GetTimeStep();
        bool tapped = devices[port]->IsTapped() || devices[port + 1]->IsTapped();
        if (delayPs != lanes[port].delayPs || tapped != lanes[port].tapped)
            links.push_back(port / 2);
        for (Lane* lane : {&lanes[port], &lanes[port + 1]})
            lane->delayPs = delayPs, lane->tapped = tapped;
    }
    model.changed = false;
    return links;
}

Ptr<PcapFileWrapper> OpenPcap(const std::string& path)
{
    const uint32_t ethernet = 1, snapLength = 65535;
    auto file = CreateObjectWithAttributes<PcapFileWrapper>("NanosecMode", BooleanValue(true));
    file->Open(path, std::ios::out | std::ios::binary);
    if (file->Fail())
        throw std::runtime_error("cannot write " + path);
    file->Init(ethernet, snapLength);
    return file;
}

EventId Schedule(int64_t delayPs, std::function<void()> action)
{
    return Simulator::Schedule(TimeStep(delayPs), action);
}

void Advance(int64_t outboxCount)
{
    Post(outboxCount, Simulator::Now().GetTimeStep());
    if (!model.changed) // by a listener of what was just posted
        Simulator::Run();
}

void End()
{
    nodes.clear();
    devices.clear();
    model.world = 0;
    Simulator::Destroy();
    lanes.clear();
    materialised.clear();
    model.frame = nullptr;
}
} // namespace testbed
